"""Self-contained pages about runs and about files of log-probs."""

from fp4rl.diagnostics.report.pages import diagnosis_page, runs_page

__all__ = ["diagnosis_page", "runs_page"]
