"""The formats of particular tutors and standards: which column plays which role, and each format's own rules."""
