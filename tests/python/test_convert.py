import random

import numpy as np
import pytest
import torch

import millpond

COMMON_TYPES = ["bool", "float16", "float32", "float64", "complex64", "complex128"] + [
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
]
TORCH_ONLY_TYPES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
    "float4_e2m1fn_x2": 17,
}


def random_view(rng, xp):
    """Random bytes seen through random slices, reversals, broadcasts and transposes."""
    shape = [rng.choice([0, 1, 2, 3, 4, 5, 5, 5]) for _ in range(rng.randrange(5))]
    values = np.random.default_rng(rng.getrandbits(32)).integers(0, 100, shape)
    view = xp.asarray(np.asarray(values).astype(rng.choice(COMMON_TYPES)))
    view = view[
        (*(slice(rng.choice([None, 1]), None, rng.choice([1, 1, 2, -1])) for _ in shape), ...)
    ]
    if rng.random() < 0.2:
        view = xp.broadcast_to(view, (2, *view.shape))
    return view.transpose(rng.sample(range(view.ndim), view.ndim))


def test_random_layouts_round_trip(device):
    name = "numpy" if device == "cpu" else "cupy"
    xp, rng, shared = pytest.importorskip(name), random.Random(1), 0
    for _ in range(400):
        view = random_view(rng, xp)
        array = millpond.asarray(view)
        assert (array.shape, array.dtype, array.device) == (view.shape, view.dtype.name, device)
        backs = [millpond.convert(array, name), xp.from_dlpack(array), xp.asarray(array)]
        if all(step >= 0 or n <= 1 for step, n in zip(array.strides, array.shape, strict=True)):
            backs.append(millpond.convert(millpond.convert(view, "torch"), name))
            shared += 1
        else:
            with pytest.raises(BufferError, match="negative strides"):
                millpond.convert(view, "torch")
        for back in backs:
            assert (back.dtype, back.tolist()) == (view.dtype, view.tolist())
            assert not view.size or millpond.asarray(back).ptr == array.ptr
        for library in ("torch", "numpy"):
            copy = millpond.convert(view, library, copy=True)
            assert copy.tolist() == view.tolist()
            assert not view.size or millpond.asarray(copy).ptr != array.ptr
    assert 100 < shared < 400


def test_reversed_columns_are_an_error_for_pytorch_and_not_a_crash():
    values = np.arange(12.0).reshape(3, 4)[:, ::-1]
    assert millpond.asarray(values).strides == (4, -1)
    for source in (values, millpond.asarray(values)):
        with pytest.raises(BufferError, match="negative strides"):
            torch.from_dlpack(source)


@pytest.mark.parametrize("shape", [(0,), (3, 0), ()])
def test_empty_and_scalar_arrays_round_trip(device, shape):
    tensor = millpond.convert(millpond.empty(shape, "int16", device=device), "torch")
    array = millpond.asarray(tensor)
    assert (array.shape, array.dtype, array.device) == (shape, "int16", device)


def test_a_mask_stays_boolean(device):
    mask = torch.tensor([True, False], device=device)
    array = millpond.asarray(mask)
    back = millpond.convert(array, "torch")
    assert (array._type, back.dtype, back.data_ptr()) == ((6, 8, 1), torch.bool, mask.data_ptr())


@pytest.mark.parametrize(("name", "code"), TORCH_ONLY_TYPES.items())
def test_narrow_floats_keep_their_type_or_are_refused_by_name(device, name, code):
    tensor = torch.arange(8, dtype=torch.uint8, device=device).view(getattr(torch, name))
    array = millpond.asarray(tensor)
    assert (array.dtype, array._type[0]) == (name, code)
    assert millpond.empty(1, tensor.dtype, device=device).dtype == name
    copy = millpond.convert(array, "torch", copy=True)
    assert (copy.dtype, copy.view(torch.uint8).tolist()) == (tensor.dtype, list(range(8)))
    with pytest.raises(BufferError, match=name):
        millpond.convert(tensor, "numpy", copy=True)


@pytest.mark.parametrize("dtype", [np.float32, np.dtype("float32"), torch.float32, "float32"])
def test_types_may_be_given_as_any_library_has_them(dtype):
    assert millpond.empty(1, dtype, device="cpu").dtype == "float32"


@pytest.mark.parametrize("export", [millpond.asarray, torch.Tensor.__dlpack__, torch.to_dlpack])
def test_lazy_conjugates_and_negations_name_their_remedy(device, export):
    conjugate = torch.tensor([1 + 2j], device=device).conj()
    with pytest.raises(BufferError, match="resolve_conj"):
        export(conjugate)
    with pytest.raises(BufferError, match="resolve_neg"):
        export(conjugate.imag)
    assert millpond.convert(conjugate.resolve_conj(), "torch").item() == 1 - 2j


def test_a_parameter_must_be_detached(device):
    parameter = torch.nn.Parameter(torch.ones(2, device=device))
    with torch.no_grad(), pytest.raises(BufferError, match="detach"):
        millpond.convert(parameter, "torch")
    assert millpond.asarray(parameter.detach()).ptr == parameter.data_ptr()


def test_tensors_without_strided_memory_are_refused():
    with pytest.raises(BufferError, match="sparse"):
        millpond.asarray(torch.eye(2).to_sparse())
    with pytest.raises(ValueError, match="meta"):
        millpond.asarray(torch.ones(2, device="meta"))


def test_a_mask_is_not_dropped():
    with pytest.raises(BufferError, match="mask"):
        millpond.convert(np.ma.array([1, 2], mask=[False, True]), "torch")


def test_a_subclass_of_tensor_is_asked_itself():
    class Tagged(torch.Tensor):
        pass

    tensor = torch.ones(2).as_subclass(Tagged)
    assert millpond.asarray(tensor).ptr == tensor.data_ptr()


def test_an_unknown_library_is_refused():
    with pytest.raises(ValueError, match="'os' is not a library"):
        millpond.convert(np.ones(1), "os")


@pytest.mark.starts_jax
def test_arrays_from_jax_are_read_only_and_go_back(device):
    jax = pytest.importorskip("jax")
    source = jax.device_put(np.arange(64, dtype="float32"), jax.devices(device.split(":")[0])[0])
    array = millpond.asarray(source)
    assert array.readonly
    back = millpond.convert(array, "jax")
    assert (back.unsafe_buffer_pointer(), back.tolist()) == (array.ptr, source.tolist())
    with pytest.raises(BufferError, match="narrowed"):
        millpond.convert(millpond.empty(4, "float64", device=device), "jax")


@pytest.mark.starts_jax
@pytest.mark.parametrize("offset", [1, 2, 3])
def test_a_view_that_is_misaligned_for_jax_is_refused_at_once(device, offset):
    pytest.importorskip("jax")
    view = torch.arange(64.0, device=device)[offset:]
    with pytest.raises(BufferError, match="copy=True"):
        millpond.convert(view, "jax")
    assert (millpond.convert(view, "jax", copy=True) + 1).tolist() == (view + 1).tolist()


@pytest.mark.starts_jax
def test_jax_computes_on_a_transposed_view_and_refuses_gaps_at_once(device):
    pytest.importorskip("jax")
    whole = torch.arange(64.0, device=device).reshape(8, 8)
    assert (millpond.convert(whole.t(), "jax") + 1).tolist() == (whole.t() + 1).tolist()
    for view in (whole[:, ::2], whole[0].expand(2, 8)):
        with pytest.raises(BufferError, match="jax cannot take"):
            millpond.convert(view, "jax")


@pytest.mark.parametrize("library", ["torch", "cupy", "jax", "numba"])
def test_gpu_memory_that_a_kernel_could_not_read_is_refused(machine, library):
    for name in (library, "cupy"):
        pytest.importorskip(name)
    machine.run(f"""
        import cupy
        whole = cupy.empty(64, "uint8")
        view = cupy.ndarray((4,), "float32", whole.data + {4 if library == "jax" else 2})
        with pytest.raises(BufferError, match="not a multiple of {16 if library == "jax" else 4}"):
            millpond.convert(view, "{library}")
    """)


def test_numba_takes_complex_numbers_that_are_aligned_like_their_parts(machine):
    pytest.importorskip("numba.cuda")
    pytest.importorskip("cupy")
    machine.run("""
        import cupy
        view = cupy.ndarray((4,), "complex64", cupy.empty(64, "uint8").data + 4)
        assert millpond.convert(view, "numba").shape == (4,)
    """)


def test_a_host_array_need_not_be_aligned():
    values = np.arange(17, dtype="uint8")[1:].view("int32")
    assert millpond.convert(values, "torch").tolist() == values.tolist()
