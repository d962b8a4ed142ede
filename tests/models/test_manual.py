import re


def test_the_examples_in_the_manual_run(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "models.md").read_text()
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert names["logits"].shape == (1000, 10)
    small = names["SmallUNet"](3, 4, nempty=True)
    assert small(names["data"], names["octree"], 5, names["query"]).shape == (1000, 4)
