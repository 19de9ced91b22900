"""The math grader: finding a response's answer, and comparing it with the label."""
