"""The method and nothing else, to read and to fork. Tests hold each file equal to its full trainer."""
