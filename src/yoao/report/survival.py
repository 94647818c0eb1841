"""The figure on survival in an attack's report."""

from collections.abc import Mapping
from typing import Any

REMEDY = "--survive (survive= in Python) makes examples that last"


def survival_figures(
    summary: Mapping[str, Any], manifest: Mapping[str, Any]
) -> list[tuple[str, str, str]]:
    """Name, value and explanation. There is none without an example that is a picture."""
    settings, shape = manifest["settings"], manifest.get("shape", [])
    if not summary["fooled"]:
        return []
    if summary.get("survival") is not None:
        how = "of fresh draws of the real processing, as a mean over the successes"
        return [("Survival", f"{summary['survival']:.1%}", how)]
    if sample := summary.get("outlasting"):
        (first, count), *others = sample["outlast"].items()
        rest = "".join(f", {number} {name}" for name, number in others)
        text = f"sampled examples outlast {first}{rest}; {REMEDY}"
        return [("Survival", f"{count} of {sample['size']}", text)]
    if not (len(shape) == 3 and shape[0] in (1, 3) and settings["bounds"]):
        return []
    when = "a run folder" if "model" not in manifest.get("identity", {}) else "a gradient method"
    return [("Survival", "not measured", f"JPEG and resizing are sampled with {when}; {REMEDY}")]
