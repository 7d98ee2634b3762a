"""Results for people: the page, the tables and the figures. None of them holds a student id."""
