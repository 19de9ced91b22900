"""fp4rl inside verl's Ray trainer. A job opts in with one of the presets in fp4rl/, which import this package."""

try:
    import verl
except ImportError as error:
    raise ImportError("fp4rl.integrations.verl needs verl: pip install 'fp4rl[verl]'") from error

if not verl.__version__.startswith("0.9.1"):
    raise ImportError(
        f"fp4rl.integrations.verl needs verl 0.9.1, not {verl.__version__}: pip install 'fp4rl[verl]'"
    )

# Each registers itself under a name of ours, so no stock engine, rollout or loss is replaced.
from fp4rl.integrations.verl import engine, losses, rollout, stock_engine  # noqa: F401
