"""Records the interface of the imported ocnn, and files made by it, for tests/release to check.

    python -m tools.pin_release tests/release/VERSION

Run it in a checkout of the release. It uses public names only, and needs the extras `train` and
`export`.
"""
