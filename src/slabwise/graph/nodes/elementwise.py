"""Element-wise operations, fused into one node as they are written."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from slabwise.geometry.regions import Region, shape_of, size_of
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.programs import device_program
from slabwise.graph.programs.program import Instruction, Operation, Program
from slabwise.graph.programs.table import fill_from_table, suits_table
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.session import DeviceArray, Session
from slabwise.runtime.buffers import allocate, item_bytes

# Past these a new node starts, which bounds both the inputs that a region holds at once and the
# cost of writing one more operation.
MAX_INSTRUCTIONS = 64
MAX_INPUTS = 8


class Elementwise(Node):
    """A program over inputs that all have the result's shape."""

    is_pointwise = is_light = True

    def __init__(self, program: Program, inputs: Sequence[Node]) -> None:
        super().__init__(inputs[0].shape, program.dtype, inputs)
        self.program = program

    def describe(self) -> str:
        names = ", ".join(step.operation.name for step in self.program.instructions)
        is_table = len(self.inputs) == 1 and suits_table(self.program, self.inputs[0].dtype)
        return f"{names} ({'as one lookup table' if is_table else 'fused on tiles'})"

    def _cost(self, input_costs: Sequence[int]) -> int:
        return sum(input_costs)

    def working_bytes(self, region: Region, run: Run) -> int:
        # Beside the registers: copies of flipped inputs, and NumPy's own temporaries.
        copies = sum(item_bytes(node.dtype) for node in self.inputs)
        per_value = self.program.register_bytes + copies + max(2 * self.program.widest_bytes, 8)
        tile_size = self.program.tile_size([node.dtype for node in self.inputs], run)
        return min(size_of(region), tile_size) * per_value

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        varying = self._table_input(inputs, run)
        if varying is None or not fill_from_table(self.program, inputs, varying, out, run):
            self.program.run(inputs, out, run)
        return out

    def runs_on(self, device: Device) -> bool:
        dtypes = tuple(node.dtype for node in self.inputs)
        return device_program.runs_on(device, self.program, dtypes)

    def device_bytes(self, region: Region) -> int:
        """A table has a value for each of its input's, and is only used for up to 16 bits."""
        is_table = len(self.inputs) == 1 and suits_table(self.program, self.inputs[0].dtype)
        table_size = 256 ** self.inputs[0].dtype.itemsize if is_table else 0
        return (size_of(region) + table_size) * self.dtype.itemsize

    def fill_on(
        self, session: Session, region: Region, inputs: Sequence[DeviceArray], run: Run
    ) -> DeviceArray | None:
        assert run.device
        return device_program.run_on(run.device, session, self.program, inputs)

    def _table_input(self, inputs: Sequence[Values], run: Run) -> int | None:
        """The one input that varies, if a table over it saves more than it costs to fill."""
        varying = [i for i, values in enumerate(inputs) if not _is_constant(values)]
        if len(varying) != 1 or any(values.dtype.hasobject for values in inputs):
            return None
        values = inputs[varying[0]]
        # Only a few tables are kept, so one of many small nodes cannot count on reusing its own.
        is_reused = len(inputs) == 1 and self.size * 4 >= run.size
        uses = min(self.size, run.size) if is_reused else values.size // len(inputs)
        pays = uses >= 1 << (8 * values.itemsize) and suits_table(self.program, values.dtype)
        return varying[0] if pays else None


def _is_constant(values: Values) -> bool:
    return not any(step for step, length in zip(values.strides, values.shape) if length > 1)


def elementwise(operation: Operation, operands: Sequence[Node]) -> Elementwise:
    """`operation` on nodes of one shape, fused with the chains that make them."""
    instructions, inputs = _assemble(operation, operands, fuse=True)
    if len(instructions) > MAX_INSTRUCTIONS or len(inputs) > MAX_INPUTS:
        instructions, inputs = _assemble(operation, operands, fuse=False)
    return Elementwise(Program(instructions), inputs)


def _assemble(
    operation: Operation, operands: Sequence[Node], fuse: bool
) -> tuple[list[Instruction], list[Node]]:
    """One list of instructions in which shared inputs and shared steps appear once."""
    slots: dict[Instruction, int] = {}
    inputs: dict[Hashable, tuple[int, Node]] = {}

    def input_slot(node: Node) -> int:
        return inputs.setdefault(node.key, (~len(inputs), node))[0]

    def operand_slot(node: Node) -> int:
        if not (fuse and isinstance(node, Elementwise)):
            return input_slot(node)
        renamed = {~i: input_slot(child) for i, child in enumerate(node.inputs)}
        for i, step in enumerate(node.program.instructions):
            moved = Instruction(step.operation, tuple(renamed[slot] for slot in step.operands))
            renamed[i] = slots.setdefault(moved, len(slots))
        return renamed[len(node.program.instructions) - 1]

    last = Instruction(operation, tuple(operand_slot(node) for node in operands))
    return [*slots, last], [node for _, node in inputs.values()]
