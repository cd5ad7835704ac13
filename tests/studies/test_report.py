from pnpscale.studies.report import verdict_in_words
from pnpscale.studies.statistics import Effect, undecided


def test_a_verdict_names_the_levers_that_it_could_not_rule_out():
    effects = {
        "capacity": (0.011, 0.0004, 0.02),
        "optimization": (0.005, -0.01, 0.02),
        "data": (0, -0.01, 0.008),
    }
    words = verdict_in_words(
        {
            "pooled_folds": False,
            "verdict": "capacity-limited",
            "limits": ["capacity"],
            "undecided": undecided({lever: Effect(*own, seeds=4) for lever, own in effects.items()}, 0.01),
            "levers": {
                lever: {"effect": dict(zip(("value", "low", "high"), own, strict=True))}
                for lever, own in effects.items()
            },
            "error": "Brier score",
            "smallest_effect": 0.01,
            "steps": 100,
            "parameters": {"baseline": 1000},
        }
    )
    assert (
        "is lowered by a larger model. A gain of 0.01 from a tuned or longer schedule is not ruled" in words
    )
    assert "0.0110 (0.0004 to 0.0200)" in words
