"""What must hold for each layer, whatever it computes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ocnn.octree import Points, init_octree
from tests.layers.catalogue import CHANNELS, OPERATORS, every_operator
from tests.layers.support import both_modes, build, clouds, features
from tests.tolerances import assert_close

pytestmark = both_modes
sizes = st.lists(st.integers(0, 25), min_size=1, max_size=3)
seeds = st.integers(0, 2**16)


def data_on(octree, nempty, dtype=torch.float32):
    return features(octree, 3, nempty, CHANNELS, dtype)


def output_and_gradient(operator, data, octree, nempty):
    data = data.detach().requires_grad_()
    out = operator(data, octree, 3, nempty)
    return out, torch.autograd.grad(out.sin().sum(), data)[0]


@settings(max_examples=12)
@given(sizes=sizes, seed=seeds)
def test_a_batch_equals_its_samples_run_alone(nempty, sizes, seed):
    samples = clouds(sizes, seed)
    batch, singles = build(samples), [build([xyz]) for xyz in samples]
    parts = [data_on(single, nempty, torch.float64) for single in singles]
    for operator in OPERATORS.values():
        alone = [operator(x, single, 3, nempty) for x, single in zip(parts, singles, strict=True)]
        assert_close(operator(torch.cat(parts), batch, 3, nempty), torch.cat(alone))


@every_operator
def test_an_empty_cloud_works_in_both_directions(device, operator, nempty):
    octree = build(clouds((0, 0))).to(device)
    out, gradient = output_and_gradient(operator, data_on(octree, nempty), octree, nempty)
    assert not out.any()
    assert gradient.shape == (0, CHANNELS)


@every_operator
def test_a_column_slice_acts_like_its_copy_and_is_left_unchanged(octree, operator, nempty):
    view = features(octree, 3, nempty, 2 * CHANNELS)[:, ::2]
    copy = view.clone()
    assert_close(operator(view, octree, 3, nempty), operator(copy, octree, 3, nempty))
    assert torch.equal(view, copy)


@every_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_neither_the_dtype_nor_the_precision(
    octree, device, operator, nempty, dtype
):
    data = data_on(octree, nempty, dtype)
    with torch.autocast(device.type, torch.bfloat16):
        out = operator(data, octree, 3, nempty)
    assert out.dtype == dtype
    assert_close(out, operator(data.double(), octree, 3, nempty))


@every_operator
def test_second_derivatives_match_finite_differences(operator, nempty):
    octree = build(clouds((9, 5)))
    data = data_on(octree, nempty, torch.float64).requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda x: operator(x, octree, 3, nempty).sin(), data, fast_mode=True
    )


@every_operator
def test_an_octree_first_used_in_inference_mode_can_be_trained_on(operator, nempty):
    octree, data = build(), data_on(build(), nempty)
    with torch.inference_mode():
        operator(data, octree, 3, nempty)
    _, got = output_and_gradient(operator, data, octree, nempty)
    assert_close(got, output_and_gradient(operator, data, build(), nempty)[1])


@every_operator
def test_nothing_is_kept_from_before_a_rebuild(operator, nempty):
    octree, samples = build(clouds((40,))), clouds((60,), seed=1)
    operator(data_on(octree, nempty), octree, 3, nempty)
    octree.build_octree(Points(samples[0]))
    data = data_on(octree, nempty)
    assert_close(operator(data, octree, 3, nempty), operator(data, build(samples), 3, nempty))


@every_operator
def test_nothing_is_kept_from_before_a_new_split(operator, nempty):
    def grow(octree, seed):
        generator = torch.Generator().manual_seed(seed)
        for depth in (2, 3):
            octree.octree_split(
                torch.rand(len(octree.keys[depth]), generator=generator) < 0.3, depth
            )
            octree.octree_grow(depth + 1)
        return octree

    octree = grow(init_octree(4, 2), seed=0)
    operator(data_on(octree, nempty), octree, 3, nempty)
    data = data_on(grow(octree, seed=1), nempty)
    fresh = grow(init_octree(4, 2), seed=1)
    assert_close(operator(data, octree, 3, nempty), operator(data, fresh, 3, nempty))


@every_operator
def test_func_grad_agrees_with_autograd(operator, nempty):
    octree = build()
    data = data_on(octree, nempty)
    got = torch.func.grad(lambda x: operator(x, octree, 3, nempty).sin().sum())(data)
    assert_close(got, output_and_gradient(operator, data, octree, nempty)[1])


@every_operator
def test_the_host_never_reads_a_value_and_every_tensor_follows_the_device(operator, nempty):
    # Meta tensors have no values, so whatever would make the host wait for a GPU raises here.
    octree = build()
    data = data_on(octree, nempty)
    out, gradient = output_and_gradient(operator, data.to("meta"), octree.to("meta"), nempty)
    assert out.is_meta and gradient.is_meta
    assert out.shape == operator(data, octree, 3, nempty).shape


@every_operator
def test_wrong_rows_are_refused_with_the_depth_and_the_mode(operator, nempty):
    octree = build()
    for data in (data_on(octree, not nempty), features(octree, 4, nempty, CHANNELS)):
        with pytest.raises(ValueError, match=f"depth 3 with nempty={nempty}"):
            operator(data, octree, 3, nempty)


@every_operator
def test_a_missing_level_and_another_device_are_refused(operator, nempty):
    octree = build()
    data = data_on(octree, nempty)
    with pytest.raises(ValueError, match="depth 7"):
        operator(data, octree, 7, nempty)
    with pytest.raises(ValueError, match="meta"):
        operator(data.to("meta"), octree, 3, nempty)
