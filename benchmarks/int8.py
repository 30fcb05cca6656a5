"""Each engine's int8 export: weights by channel, and dynamic activations in transformers."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch

Inputs = tuple[torch.Tensor, ...]


def is_transformer(module: torch.nn.Module) -> bool:
    return any("Attention" in type(layer).__name__ for layer in module.modules())


def write_rushlight(
    module: torch.nn.Module,
    inputs: Inputs,
    path: Path,
    samples: Sequence[Inputs] = (),
    backend: str | None = None,
) -> None:
    import rushlight

    scheme = "int8-dynamic" if is_transformer(module) else "int8"
    rushlight.export(
        module, inputs, quantize=scheme, calibration=samples or [inputs], backend=backend
    ).save(path)


def write_executorch(
    module: torch.nn.Module,
    inputs: Inputs,
    path: Path,
    samples: Sequence[Inputs] = (),
    delegate: bool = True,
) -> None:
    import executorch.kernels.quantized  # noqa: F401 (declares the out variants)
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    dynamic = is_transformer(module)
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
    quantizer = xnnpack.XNNPACKQuantizer()
    if dynamic:
        quantizer.set_operator_type(torch.ops.aten.linear.default, config)
        quantizer.transform_for_annotation = lambda model: model  # It turns indices into floats.
    else:
        quantizer.set_global(config)
    observed = prepare_pt2e(torch.export.export(module, inputs).module(), quantizer)
    with torch.no_grad():
        for sample in samples or [inputs]:
            observed(*sample)
    program = torch.export.export(convert_pt2e(observed), inputs)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()] * delegate)
    path.write_bytes(edge.to_executorch().buffer)


def write_onnx(module: torch.nn.Module, inputs: Inputs, path: Path) -> None:
    import onnx
    from onnxruntime import quantization

    with TemporaryDirectory() as folder:
        plain = Path(folder, "float.onnx")
        torch.onnx.export(module, inputs, plain, dynamo=True, external_data=False)
        model = onnx.load(plain)
    # The quantizer transposes some weights, and then trips over their recorded shapes.
    del model.graph.value_info[:]
    options = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
    if is_transformer(module):
        quantization.quantize_dynamic(model, path, ["MatMul", "Gemm"], **options)
        return
    feeds = iter([{p.name: x.numpy() for p, x in zip(model.graph.input, inputs, strict=True)}])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    # Unsigned activations are what its fast x86 kernels take.
    quantization.quantize_static(
        model, path, reader, activation_type=quantization.QuantType.QUInt8, **options
    )
