import numpy as np
import pytest

from rushlight.errors import FormatError, InputError
from rushlight.formats import schema
from rushlight.formats.pte import write_program
from rushlight.runtime import Runtime
from rushlight.runtime.memory import MemoryManager, parse_tensor

CONSTANT = np.arange(6, dtype=np.float32)
INITIAL = np.array([5, -1, 3, 0, 2, 7], np.float32)


def tensor(index=0, place=None, dim_order=(0, 1), dynamism=schema.TensorShapeDynamism.STATIC):
    allocation = place and schema.AllocationDetails(*place, 0)
    return schema.Tensor(
        schema.ScalarType.FLOAT, 0, [2, 3], list(dim_order), False, 0, index, allocation, dynamism
    )


@pytest.fixture
def program():
    empty = schema.Program(0, [], [], [], [], schema.SubsegmentOffsets(0, []))
    return Runtime.get().load_program(
        bytearray(bytes(write_program(empty, [b"", CONSTANT], [b"", INITIAL])))
    )


def test_own_arenas_are_zeroed_aligned_and_writable():
    memory = MemoryManager([1, np.int64(100), 0, 70_000])
    assert memory.sizes == [1, 100, 0, 70_000]
    for memory_id in 1, 2, 4:
        arena = memory.arena(memory_id)
        assert arena.dtype == np.uint8 and arena.ctypes.data % 64 == 0 and not arena.any()
        arena[0] = 9
        assert memory.arena(memory_id)[0] == 9


def test_given_buffers_are_used_in_place():
    raw, floats = bytearray(8), np.zeros((2, 2), np.float32)
    memory = MemoryManager([raw, floats, bytearray()])
    assert memory.sizes == [8, 16, 0]
    memory.arena(1)[0] = 1
    memory.arena(2).view(np.float32)[3] = 2
    assert (raw[0], floats[1, 1]) == (1, 2)


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (-1, "arena 1 cannot have -1"),
        (2**62, "cannot allocate"),
        (2**70, "cannot allocate"),
        (b"abc", "read-only"),
        (1.5, "got float"),
        (np.zeros(8, np.uint8)[::2], "contiguous"),
    ],
)
def test_bad_arenas(item, cause):
    with pytest.raises(InputError, match=cause):
        MemoryManager([item])


@pytest.mark.parametrize("memory_id", [-1, 0, 2])
def test_memory_ids_start_at_one(memory_id):
    with pytest.raises(InputError, match=f"no arena {memory_id}"):
        MemoryManager([8]).arena(memory_id)


def test_a_constant_is_read_only(program):
    constant = parse_tensor(program, None, tensor(1, dim_order=(1, 0))).numpy()
    assert np.array_equal(constant, CONSTANT.reshape(3, 2).T)
    assert not constant.flags.writeable


def test_a_planned_tensor_is_in_its_arena_and_left_as_it_is(program):
    memory = MemoryManager([8, 40])
    memory.arena(2).view(np.float32)[:] = 4
    planned = parse_tensor(program, memory, tensor(place=(2, 16)))
    assert planned.data_ptr == memory.arena(2).ctypes.data + 16
    assert (planned.numpy() == 4).all()


def test_an_unplanned_tensor_has_no_data(program):
    bounded = tensor(dynamism=schema.TensorShapeDynamism.DYNAMIC_BOUND)
    unplanned = parse_tensor(program, MemoryManager([]), bounded)
    assert (unplanned.data_ptr, unplanned.sizes) == (0, (2, 3))
    unplanned.resize([1, 3])
    assert (unplanned.sizes, bounded.sizes) == ((1, 3), [2, 3])


def test_an_initial_state_is_filled_at_each_parse(program):
    memory, state = MemoryManager([24]), tensor(1, (1, 0))
    first = parse_tensor(program, memory, state)
    assert np.array_equal(first.numpy().ravel(), INITIAL)
    first.numpy()[:] = 0
    assert parse_tensor(program, memory, state).data_ptr == first.data_ptr
    assert np.array_equal(first.numpy().ravel(), INITIAL)


def test_another_manager_gives_an_independent_copy(program):
    state = tensor(1, (1, 0))
    first = parse_tensor(program, MemoryManager([24]), state)
    first.numpy()[:] = 0
    second = parse_tensor(program, MemoryManager([24]), state)
    assert np.array_equal(second.numpy().ravel(), INITIAL)
    assert not first.numpy().any()


def test_a_tensor_must_fit_its_memory(program):
    with pytest.raises(InputError, match="ends at byte 28 of arena 1, which has 24"):
        parse_tensor(program, MemoryManager([24]), tensor(place=(1, 4)))
    with pytest.raises(InputError, match="no arena 2"):
        parse_tensor(program, MemoryManager([24]), tensor(place=(2, 0)))
    with pytest.raises(InputError, match="needs a memory manager"):
        parse_tensor(program, None, tensor(place=(1, 0)))
    with pytest.raises(FormatError, match="no permutation"):
        parse_tensor(program, None, tensor(dim_order=(0, 0)))
