"""Functions, with `with` blocks for loops and branches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from rushlight.compiler.dtypes import INT64, DType
from rushlight.compiler.emit.language.memory import Pointer, Variable
from rushlight.compiler.emit.language.table import CODE
from rushlight.compiler.emit.language.values import Operand, Value, llvm_constant, llvm_type
from rushlight.compiler.graph.primitives import Primitive
from rushlight.compiler.target import Target


@dataclass(eq=False)
class Scope:
    """The body of a function, loop or branch.

    A scope is joined to its parent only when it closes. Until then, code added to the parent
    runs before it, which is how invariant work leaves a loop.
    """

    builder: ir.IRBuilder
    depth: int


class Function:
    """A function under construction. Its parameters and result are the target's words."""

    def __init__(
        self, module: ir.Module, target: Target, name: str, parameters: int, public: bool = False
    ) -> None:
        word = llvm_type(target.word)
        self.module = module
        self.target = target
        self.llvm = ir.Function(module, ir.FunctionType(word, [word] * parameters), name)
        self.llvm.attributes.add("nounwind")
        self.llvm.linkage = "" if public else "internal"
        self.frame = ir.IRBuilder(self._block())
        self.scope = Scope(ir.IRBuilder(self._block()), 0)
        self.frame.position_before(self.frame.branch(self.builder.block))
        self.parameters = [Value(self, parameter, target.word) for parameter in self.llvm.args]

    @property
    def builder(self) -> ir.IRBuilder:
        return self.scope.builder

    def _block(self) -> ir.Block:
        return self.llvm.append_basic_block()

    def code_for(self, operation: Primitive) -> Callable[..., Value]:
        return operation.definition or CODE[operation]

    def variable(self, initial: Value) -> Variable:
        return Variable(initial)

    def lanes_of(self, dtype: DType) -> int:
        return self.target.lanes_of(dtype.itemsize)

    def constant(self, number: float, dtype: DType = INT64, lanes: int = 1) -> Value:
        return Value(self, llvm_constant(number, dtype, lanes), dtype, lanes, number)

    def value(self, operand: Operand, dtype: DType = INT64) -> Value:
        if isinstance(operand, Value):
            assert operand.dtype == dtype, (operand.dtype, dtype)
            return operand
        return self.constant(operand, dtype)

    def word(self, operand: Value | int) -> Value:
        """An integer that is known to fit the target's word, in that type."""
        dtype = self.target.word
        return (
            operand.astype(dtype) if isinstance(operand, Value) else self.constant(operand, dtype)
        )

    def lane_numbers(self, lanes: int) -> Value:
        word = self.target.word
        return Value(self, ir.Constant(llvm_type(word, lanes), list(range(lanes))), word, lanes)

    def table(self, words: Sequence[int]) -> Value:
        """The address of a constant array of words."""
        kind = ir.ArrayType(llvm_type(self.target.word), len(words))
        data = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("table"))
        data.initializer = ir.Constant(kind, list(words))
        data.global_constant, data.linkage = True, "private"
        return Pointer(self, data, INT64).address()

    def address_of(self, other: Function) -> Value:
        return Pointer(self, other.llvm, INT64).address()

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        """Add code to a scope that is still open."""
        current, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = current

    def _nested(self) -> Scope:
        return Scope(ir.IRBuilder(self._block()), self.scope.depth + 1)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int) -> Iterator[Value]:
        """The counter has the type of its ends, which is int64 for Python's numbers."""
        body, after = self._nested(), self._block()
        top = body.builder.block
        dtype = next((each.dtype for each in (start, stop) if isinstance(each, Value)), INT64)
        counter = Value(self, body.builder.phi(llvm_type(dtype)), dtype)
        first, end = self.value(start, dtype), self.value(stop, dtype)
        with self.within(body):
            yield counter
            following = counter + 1
            counter.llvm.add_incoming(following.llvm, self.builder.block)
            self.builder.cbranch(following.ne(end).llvm, top, after)
        counter.llvm.add_incoming(first.llvm, self.builder.block)
        if first.literal is not None and end.literal is not None and first.literal < end.literal:
            self.jump(top)
        else:
            self.builder.cbranch((first < end).llvm, top, after)
        self.builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._nested(), self._block()
        top = body.builder.block
        with self.within(body):
            yield
            self.jump(after)
        self.builder.cbranch(condition.llvm, top, after)
        self.builder.position_at_end(after)

    @contextmanager
    def forever(self) -> Iterator[ir.Block]:
        """Loop until a `jump` to the label that this yields."""
        top, after = self.label(), self.label()
        self.place(top)
        yield after
        self.jump(top)
        self.builder.position_at_end(after)

    def label(self) -> ir.Block:
        return self._block()

    def place(self, label: ir.Block) -> None:
        self.jump(label)
        self.builder.position_at_end(label)

    def jump(self, label: ir.Block) -> None:
        if not self.builder.block.is_terminated:
            self.builder.branch(label)

    def finish(self, result: Value | int = 0) -> None:
        """Return from the function."""
        self.builder.ret(self.word(result).llvm)

    def call(
        self,
        callee: str | Function | Value,
        *arguments: Value | Pointer | int,
        returns: DType | None = None,
        lanes: int = 1,
    ) -> Value:
        """Call a symbol by name, a function of this module, or an address."""
        passed = [(self.word(each) if isinstance(each, int) else each).llvm for each in arguments]
        result = ir.VoidType() if returns is None else llvm_type(returns, lanes)
        signature = ir.FunctionType(result, [each.type for each in passed])
        if isinstance(callee, Function):
            target, returns = callee.llvm, self.target.word
        elif isinstance(callee, str):
            target = self.module.globals.get(callee) or ir.Function(self.module, signature, callee)
        else:
            target = self.builder.inttoptr(callee.llvm, signature.as_pointer())
        return Value(self, self.builder.call(target, passed), returns or INT64, lanes)
