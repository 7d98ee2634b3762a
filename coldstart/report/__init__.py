"""Results for people: the page, the tables and the charts. None of them holds a student id."""
