"""What both kinds of kernel share: checking a call, planning it once, and passing its arguments."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hessianfree.cuda.driver.kernels import Grid
from hessianfree.cuda.tensor import (
    ALIGNMENT,
    Shape,
    Tensor,
    broadcast_shape,
    c_strides,
    require_aligned,
    require_writable,
)
from hessianfree.gpu.toolbox import compiling
from hessianfree.gpu.toolbox.call import Call
from hessianfree.gpu.toolbox.loops import Loop
from hessianfree.gpu.toolbox.parameters import (
    C_TYPES,
    IDENTIFIER,
    Parameter,
    cast,
    decide_types,
    parse,
)
from hessianfree.support.cache import RecentlyUsed

_PLANS_KEPT = 128


@dataclass
class Plan:
    """What is the same for all calls whose arguments have the same layouts."""

    types: dict[str, np.dtype]
    dtypes: list[np.dtype]
    out_shape: Shape
    function: Any = None
    #: For each launch, its grid and its ``Loop``.
    launches: list[tuple[Grid, bytes]] = field(default_factory=list)
    #: For each array, what follows its address in its argument. A number takes that room too.
    descriptions: list[bytes] = field(default_factory=list)


class Kernel:
    """Code for one element, and the kernels that have been generated from it."""

    template: ClassVar[str]
    #: Whether an output may lie just where an input does.
    works_in_place: ClassVar[bool]

    def __init__(self, in_params: str, out_params: str, name: str, **code: str) -> None:
        self.parameters = parse(in_params, out_params)
        self.nout = sum(parameter.is_output for parameter in self.parameters)
        self.nin = len(self.parameters) - self.nout
        for label, text in {"name": name, **code}.items():
            if not isinstance(text, str):
                raise TypeError(f"{label} must be a string, not {text!r}")
        if not IDENTIFIER.fullmatch(name):
            raise ValueError(f"name must be made of letters, digits and _, as in C, not {name!r}")
        self.name, self._code = name, code
        self._plans: RecentlyUsed[Plan] = RecentlyUsed(_PLANS_KEPT)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def _out_shape(self, arguments: list[Any], options: Any) -> Shape:
        """The shape of the outputs. `arguments` may lack them."""
        raise NotImplementedError

    def _lay_out(self, call: Call, plan: Plan, arguments: list[Any], options: Any) -> None:
        """Give a plan its launches, and `_generate` its kernel."""
        raise NotImplementedError

    def _copy_of(self, call: Call, tensor: Tensor) -> Tensor:
        """A copy of an input that the kernel could overwrite before reading it."""
        raise NotImplementedError

    def _scratch(self, call: Call, plan: Plan) -> list[bytes]:
        """The arguments between the loop and the user's."""
        return []

    def launch(self, call: Call, arguments: list[Any], options: Hashable = None) -> Any:
        """Run it on arguments that `call` has taken, where no output overlaps an input."""
        layouts = [each.layout if isinstance(each, Tensor) else type(each) for each in arguments]
        key: tuple[Any, ...] = (call.device, call.samples, options, *layouts)
        plan = self._plans.get(key, lambda: self._plan(call, arguments, options))
        for dtype in plan.dtypes[len(arguments) :]:
            arguments = [*arguments, call.empty(plan.out_shape, dtype)]
        if plan.launches:
            encoded = [
                each.pointer.to_bytes(8, "little") + description
                if isinstance(each, Tensor)
                else cast(parameter.name, each, dtype).tobytes().ljust(ALIGNMENT, b"\0")
                for parameter, each, dtype, description in zip(
                    self.parameters, arguments, plan.dtypes, plan.descriptions, strict=True
                )
            ]
            for grid, loop in plan.launches:
                call.launch(plan.function, grid, loop, *self._scratch(call, plan), *encoded)
        if self.nout == 1:
            return arguments[-1].result
        return tuple(output.result for output in arguments[self.nin :])

    def _take(self, call: Call, values: Sequence[Any]) -> list[Any]:
        if len(values) not in (self.nin, self.nin + self.nout):
            names = [parameter.name for parameter in self.parameters]
            raise TypeError(
                f"{self.name} takes the inputs ({', '.join(names[: self.nin])}), and then all or "
                f"none of the outputs ({', '.join(names[self.nin :])}), not {len(values)} arguments"
            )
        arguments = [
            call.take_array(name, value, True) if is_output else call.take(name, value)
            for (name, _, _, is_output), value in zip(self.parameters, values, strict=False)
        ]
        outputs = range(self.nin, len(arguments))
        for place, each in enumerate(arguments[: self.nin] if outputs else []):
            if isinstance(each, Tensor) and any(self._clash(arguments, place, o) for o in outputs):
                arguments[place] = self._copy_of(call, each)
        return arguments

    def _clash(self, arguments: list[Any], read: int, written: int) -> bool:
        """Whether a thread could overwrite what another has yet to read."""
        source, out = arguments[read], arguments[written]
        is_raw = self.parameters[read].is_raw or self.parameters[written].is_raw
        is_in_place = self.works_in_place and not is_raw and source.coincides(out)
        return not is_in_place and source.overlaps(out)

    def _walked(self, arguments: Sequence[Any]) -> dict[int, Tensor]:
        """The arrays that the loop steps through, by their places among the arguments."""
        return {
            index: each
            for index, each in enumerate(arguments)
            if isinstance(each, Tensor) and not self.parameters[index].is_raw
        }

    def _broadcast(self, arguments: Sequence[Any]) -> Shape | None:
        shapes = {self.parameters[i].name: x.shape for i, x in self._walked(arguments).items()}
        return broadcast_shape(shapes) if shapes else None

    def _plan(self, call: Call, given: list[Any], options: Any) -> Plan:
        types = decide_types(self.parameters, given)
        dtypes = [parameter.dtype(types) for parameter in self.parameters]
        plan = Plan(types, dtypes, self._out_shape(given, options))
        for parameter, each in zip(self.parameters, given, strict=False):
            if isinstance(each, Tensor):
                _check_array(parameter, each, plan.out_shape, call.samples)
        arguments = list(given)
        for dtype in dtypes[len(given) :]:  # as `Call.empty` will lay them out
            new = Tensor(0, plan.out_shape, c_strides(plan.out_shape, dtype.itemsize), dtype)
            arguments.append(replace(new, spacing=new.size * dtype.itemsize))
        self._lay_out(call, plan, arguments, options)
        return plan

    def _generate(
        self, call: Call, plan: Plan, arguments: list[Any], loop: Loop, pack: int, **fields: Any
    ) -> None:
        """Describe the arrays, whose strides `loop` has in their order, and compile the kernel."""
        walks = {index: loop.walk(place) for place, index in enumerate(self._walked(arguments))}
        bindings = [
            _bind(parameter, f"_{index}", each, C_TYPES[dtype], walks.get(index), loop)
            for index, (parameter, each, dtype) in enumerate(
                zip(self.parameters, arguments, plan.dtypes, strict=True)
            )
        ]
        plan.descriptions = [each.description for each in bindings]
        inputs, outputs, uniforms = (
            [each for each in bindings if each.role == role]
            for role in ("Input", "Output", "uniform")
        )
        name = f"{self.name}_{self.template}"  # so that it may be called exp, or int
        typedefs = (f"typedef {C_TYPES[dtype]} {letter};" for letter, dtype in plan.types.items())
        fields |= {
            "name": name,
            "index": "long long" if loop.is_wide else "int",
            "rank": loop.rank,
            "pack": pack,
            "typedefs": " ".join(sorted(typedefs)),
            "parameters": "".join(f", const {each.parameter}" for each in bindings),
            "members": " ".join(f"{each.variable};" for each in uniforms),
            "uniforms": "".join(f", {each.value}" for each in uniforms),
            "inputs": "".join(f", {each.value}" for each in inputs),
            "outputs": "".join(f", {each.value}" for each in outputs),
            "elements": "".join(f", {each.variable}" for each in inputs + outputs),
            "input_elements": ", ".join(each.variable for each in inputs),
            "output_elements": "".join(f", {each.variable}" for each in outputs),
        }
        text = compiling.program(f"{self.template}.cu.in", fields, self._code)
        leading = plan.launches[0][1], *self._scratch(call, plan)
        sizes = [*map(len, leading), *(8 + len(each) for each in plan.descriptions)]
        plan.function = compiling.load(call.device, text, name, sizes, self._code)


class _Binding(NamedTuple):
    """An argument in C++. Numbers and raw arrays are uniform: the same for every element."""

    role: str
    #: The kernel's parameter, what is taken from it, and the variable that the user's code sees.
    parameter: str
    value: str
    variable: str
    description: bytes


def _bind(
    parameter: Parameter, slot: str, argument: Any, c_type: str, walk: list[int] | None, loop: Loop
) -> _Binding:
    name, element = parameter.name, c_type if parameter.is_output else f"const {c_type}"
    if walk is not None:
        role = "Output" if parameter.is_output else "Input"
        declared = f"_toolbox::{role}<{c_type}> {slot}"
        return _Binding(role, declared, slot, f"{element}& {name}", loop.encode(walk))
    if isinstance(argument, Tensor):
        raw = f"_toolbox::Raw<{element}, {len(argument.shape)}, {int(argument.is_contiguous)}>"
        facts = np.array(
            [argument.size, *(argument.shape or [1]), *(argument.strides or [0])], "i8"
        )
        return _Binding("uniform", f"{raw} {slot}", slot, f"{raw} {name}", facts.tobytes())
    declared = f"_toolbox::Scalar<{c_type}> {slot}"
    return _Binding("uniform", declared, f"{slot}.value()", f"{c_type} {name}", bytes(8))


def _check_array(parameter: Parameter, array: Tensor, out_shape: Shape, samples: int) -> None:
    name = parameter.name
    require_aligned(name, array)
    if parameter.is_raw:
        if array.spacing:
            raise ValueError(f"{name} is raw, so it cannot be part of a sample")
    elif parameter.is_output:
        if array.shape != out_shape:
            raise ValueError(f"{name} must have shape {out_shape}, not {array.shape}")
        require_writable(name, array, samples)
