"""A report on whether the loader works on this machine, to be pasted into a bug report."""

from headrace._check import loads, versions


def check(images: int) -> bool:
    """Print the report, and return whether every load passed."""
    builds = versions.dali_builds()
    print(*versions.describe(builds), "", sep="\n", flush=True)
    failures = loads.compare_all(images, has_dali=bool(builds))
    print(f"\n{failures} FAILED." if failures else "\nAll passed.")
    return not failures
