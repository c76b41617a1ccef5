"""Answer extraction and rule-based grading. The entry points are `extraction.split_answer` and `matching.Matcher`."""
