"""A worker that simulates a release with a different fold: its windows are a third as long."""

from stream.engine import fold
from tests.faults.worker import patch_attribute, run_patched_worker, wrap_function

if __name__ == "__main__":
    patch_attribute(fold, "FOLD_NUMBER", fold.FOLD_NUMBER - 1)

    @wrap_function(fold.Fold, "__init__")
    def _(initialize, self, rules, *args):
        funnels = tuple(
            type(funnel)(**funnel.model_dump() | {"window": funnel.window / 3}) for funnel in rules.funnels
        )
        initialize(self, type(rules)(**dict(rules) | {"funnels": funnels}), *args)

    run_patched_worker()
