"""Child processes for code that must be stoppable whatever it does: rewards, tools and the math grader.

A worker loads its program once. It then answers requests itself, or forks copies of itself that do. Requests are
pickled, but replies are JSON, so that nothing a child sends can run code in the parent.
"""

from fp4rl.errors import require_supported_system

require_supported_system()
