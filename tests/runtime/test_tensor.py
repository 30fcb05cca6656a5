import array
import itertools
import mmap
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from rushlight.errors import Error, InputError
from rushlight.formats.scalar_types import ScalarType
from rushlight.runtime.tensor import TensorShapeDynamism, make_tensor

TORCH_TYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]
FLOAT8_TYPES = [
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
]


def floats(count):
    return np.arange(count, dtype=np.float32)


def test_properties():
    data = floats(20)
    tensor = make_tensor([4, 5], data)
    assert (tensor.sizes, tensor.strides, tensor.dim_order) == ((4, 5), (5, 1), (0, 1))
    assert (tensor.dim, tensor.numel, tensor.nbytes) == (2, 20, 80)
    assert tensor.dtype is ScalarType.FLOAT
    assert tensor.dynamism is TensorShapeDynamism.DYNAMIC_BOUND
    assert tensor.data_ptr == data.ctypes.data
    assert np.array_equal(tensor.numpy(), data.reshape(4, 5))


@pytest.mark.parametrize("data", [floats(6), floats(6).reshape(2, 3), [0, 1, 2, 3, 4, 5]])
def test_no_sizes_means_one_axis(data):
    assert make_tensor(data=data).numpy().tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("data", [2.5, [2.5], np.float32(2.5), np.array(2.5), torch.tensor(2.5)])
def test_empty_sizes_mean_a_scalar(data):
    tensor = make_tensor([], data)
    assert (tensor.dim, tensor.numel, tensor.strides) == (0, 1, ())
    assert tensor.numpy().tolist() == 2.5


@pytest.mark.parametrize("data", [None, [], b"", floats(20)])
@pytest.mark.parametrize("sizes", [(0, 5), (5, 0), (2, 0, 3)])
def test_no_elements(sizes, data):
    tensor = make_tensor(sizes, data)
    assert (tensor.data_ptr, tensor.numel, tensor.numpy().shape) == (0, 0, sizes)
    assert tensor.strides == torch.empty(sizes).stride()


def test_no_data():
    tensor = make_tensor([2, 3])
    assert (tensor.data_ptr, tensor.nbytes) == (0, 24)
    with pytest.raises(InputError, match="has no data"):
        tensor.numpy()


@pytest.mark.parametrize("sizes", [(3, 4), (2, 3, 4), (2, 1, 3, 1)])
def test_dim_order_and_strides_imply_each_other(sizes):
    for order in itertools.permutations(range(len(sizes))):
        strides = torch.empty_permuted(sizes, order).stride()
        data = floats(np.prod(sizes))
        by_order = make_tensor(sizes, data, dim_order=order)
        by_strides = make_tensor(sizes, data, strides=strides)
        by_both = make_tensor(sizes, data, order, strides)
        assert by_order.strides == by_strides.strides == by_both.strides == strides
        assert 1 in sizes or by_strides.dim_order == order
        assert np.array_equal(by_order.numpy(), torch.from_numpy(data).as_strided(sizes, strides))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"dim_order": [0]}, "no permutation"),
        ({"dim_order": [0, 0]}, "no permutation"),
        ({"dim_order": [1, 2]}, "no permutation"),
        ({"strides": [1]}, "length"),
        ({"strides": [1, 3], "dim_order": [0, 1]}, r"strides \[4, 1\], not \[1, 3\]"),
        ({"strides": [8, 1]}, "strides"),
        ({"strides": [8, 2]}, "strides"),
        ({"strides": [0, 1]}, "strides"),
        ({"strides": [-4, 1]}, "strides"),
        ({"sizes": [3, -4]}, "negative"),
        ({"sizes": [1.5]}, "integers"),
        ({"sizes": None, "data": None}, "sizes or data"),
        ({"data": floats(11)}, "12 elements, and the data has 11"),
        ({"data": [1.0] * 13}, "12 elements, and the data has 13"),
        ({"data": [[1], [2, 3]]}, "regular list"),
        ({"data": ["a"] * 12}, "not supported"),
        ({"data": ["1"] * 12, "dtype": "float32"}, "not supported"),
        ({"data": "text"}, "got str"),
        ({"data": floats(24)[::2]}, "contiguous"),
        ({"data": floats(12).reshape(2, 6).T}, "contiguous"),
        ({"data": torch.empty(12, device="meta")}, "cannot read"),
        ({"dtype": "decimal"}, "not supported"),
    ],
)
def test_refusals(arguments, cause):
    with pytest.raises(Error, match=cause):
        make_tensor(**{"sizes": [3, 4], "data": floats(12), **arguments})


def test_an_array_is_borrowed_and_kept_alive():
    data = floats(4)
    tensor, alive = make_tensor([2, 2], data, dtype=ScalarType.FLOAT), weakref.ref(data)
    data[0] = 7
    del data
    assert alive() is not None and tensor.numpy()[0, 0] == 7
    del tensor
    assert alive() is None


def test_a_channels_last_tensor_is_borrowed_in_its_own_order():
    source = torch.randn(2, 3, 4, 5, requires_grad=True).to(memory_format=torch.channels_last)
    tensor = make_tensor(source.shape, source)
    assert (tensor.dim_order, tensor.data_ptr) == ((0, 2, 3, 1), source.data_ptr())
    assert np.array_equal(tensor, source.detach())


def test_other_arrays_are_borrowed():
    class OnlyDLPack:
        __dlpack__, __dlpack_device__ = (data := floats(3)).__dlpack__, data.__dlpack_device__

    assert make_tensor(data=OnlyDLPack()).data_ptr == OnlyDLPack.data.ctypes.data
    assert make_tensor(data=make_tensor(data=OnlyDLPack.data)).numpy().tolist() == [0, 1, 2]
    typed = array.array("h", [1, 2])
    tensor = make_tensor(data=typed)
    assert (tensor.dtype, tensor.data_ptr) == (ScalarType.SHORT, typed.buffer_info()[0])


def test_a_list_is_copied():
    data = [1, 2]
    tensor = make_tensor(data=data)
    data[0] = 7
    assert tensor.numpy().tolist() == [1, 2]


def test_raw_bytes():
    raw = floats(4).tobytes()
    assert make_tensor(data=raw).numpy().tolist() == [0, 1, 2, 3]
    assert make_tensor([3], raw + b"x").numpy().tolist() == [0, 1, 2]
    assert make_tensor([2], b"\1\0\2\0", dtype=ScalarType.SHORT).numpy().tolist() == [1, 2]
    assert make_tensor([2], b"\1\2", dtype=ScalarType.BYTE).numpy().tolist() == [1, 2]
    with pytest.raises(InputError, match="4 elements, and the data has 3"):
        make_tensor([4], raw[:-1])


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([True], ScalarType.BOOL),
        ([1], ScalarType.LONG),
        ([1.0], ScalarType.DOUBLE),
        (np.ones(1, np.uint8), ScalarType.BYTE),
        (torch.ones(1, dtype=torch.bfloat16), ScalarType.BFLOAT16),
    ],
)
def test_the_type_is_the_datas(data, dtype):
    assert make_tensor(data=data).dtype is dtype


@pytest.mark.parametrize("source_type", TORCH_TYPES, ids=str)
def test_conversion_follows_torch(source_type):
    source = torch.tensor([0, 1, 2.7, 100.3], dtype=torch.float64).to(source_type)
    for target in TORCH_TYPES:
        if torch.can_cast(source_type, target):
            converted = torch.from_dlpack(make_tensor(data=source, dtype=target))
            assert converted.dtype == target and torch.equal(converted, source.to(target))
        else:
            with pytest.raises(InputError, match="cannot convert"):
                make_tensor(data=source, dtype=target)


def test_narrowing_wraps_or_overflows():
    wrapped = make_tensor(data=[2**31, 2**32 + 5, -1], dtype=np.int32)
    assert wrapped.numpy().tolist() == [-(2**31), 5, -1]
    assert make_tensor(data=[1e300], dtype=ScalarType.HALF).numpy().tolist() == [np.inf]


@pytest.mark.parametrize("dtype", TORCH_TYPES + FLOAT8_TYPES, ids=str)
def test_dlpack_shares_memory(dtype):
    source = torch.arange(6).to(dtype).reshape(2, 3).T
    tensor = make_tensor(source.shape, source)
    for shared in torch.from_dlpack(tensor), torch.from_dlpack(tensor.__dlpack__()):
        assert (shared.dtype, shared.stride()) == (dtype, source.stride())
        assert shared.data_ptr() == source.data_ptr()


def test_array_protocol_copies_only_on_request():
    tensor = make_tensor(data=floats(3))
    assert np.asarray(tensor).ctypes.data == tensor.data_ptr != np.array(tensor).ctypes.data
    assert np.asarray(tensor, np.float64).dtype == np.float64


@pytest.mark.parametrize("dynamism", list(TensorShapeDynamism)[1:])
def test_resize_within_the_original_memory(dynamism):
    data = floats(20)
    tensor = make_tensor([4, 5], data, dim_order=[1, 0], dynamism=dynamism)
    tensor.resize([2, 3])
    assert (tensor.strides, tensor.nbytes) == ((1, 2), 24)
    assert tensor.numpy().tolist() == [[0, 2, 4], [1, 3, 5]]
    tensor.resize([10, 2])
    for sizes, cause in ([3, 7], "84 bytes, of 80"), ([20], "axes"), ([-1, 2], "negative"):
        with pytest.raises(InputError, match=cause):
            tensor.resize(sizes)
    assert (tensor.sizes, tensor.data_ptr) == ((10, 2), data.ctypes.data)


def test_a_static_tensor_keeps_its_sizes():
    tensor = make_tensor([4, 5], floats(20), dynamism=TensorShapeDynamism.STATIC)
    tensor.resize([4, 5])
    with pytest.raises(InputError, match="static"):
        tensor.resize([5, 4])


@pytest.mark.parametrize(
    "view_of",
    [lambda t: t, lambda t: t.numpy()[1:].T, torch.from_dlpack, lambda t: make_tensor([2], t)],
)
def test_the_deleter_runs_once_after_the_last_view_and_is_released(view_of):
    calls = []

    def deleter():
        calls.append("deleted")

    held = weakref.ref(deleter)
    view = view_of(make_tensor([2, 2], floats(4), deleter=deleter))
    del deleter
    assert calls == [] and held() is not None
    del view
    assert calls == ["deleted"] and held() is None


@pytest.mark.parametrize("data", [None, [1.0], floats(1)])
def test_the_deleter_may_take_the_data(data):
    calls = []
    tensor = make_tensor([1], data, deleter=calls.append)
    assert calls == []
    del tensor
    assert len(calls) == 1 and calls[0] is data


def test_the_deleter_can_close_a_mapping():
    mapping = mmap.mmap(-1, 16)
    make_tensor(data=mapping, deleter=mapping.close)
    assert mapping.closed


def test_read_only_data_stays_read_only():
    assert not make_tensor(data=bytes(4), deleter=lambda: None).numpy().flags.writeable


def test_torch_is_not_imported():
    script = (
        "import sys, rushlight.runtime.memory, rushlight.runtime.tensor as t;"
        "t.make_tensor(data=[1.5], dtype='bfloat16').numpy();"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
