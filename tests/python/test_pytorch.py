"""PyTorch's modules, tensors and streams."""

import pytest
from runtime_models import assert_right, noise, perceptron

import ingot

torch = pytest.importorskip("torch")
MODEL = perceptron()


class Disagreeing(torch.nn.Module):
    """Computes something else while it is exported, from some batch size on."""

    def __init__(self, from_batch):
        super().__init__()
        self.from_batch = from_batch

    def forward(self, x):
        return x + 1 if torch.compiler.is_exporting() or len(x) < self.from_batch else x - 1


def test_tensors_of_any_strides(device):
    engine, x = ingot.build(MODEL, device=device), noise(4, 64)
    tensor = torch.from_numpy(x).to(device)
    for view in (tensor, tensor.T.contiguous().T, tensor.clone().requires_grad_()):
        assert_right(engine.run([view]), MODEL, {"x": x})
    assert torch.equal(torch.from_dlpack(engine.to_device(x)), tensor)


def test_run_waits_for_the_producer(device):
    if device != "cuda":
        pytest.skip("streams need --device=cuda")
    engine, x = ingot.build(MODEL, device=device), noise(4, 64)
    source = torch.from_numpy(x).to(device)
    for runner in (engine, engine.context()):
        runner.run([source])
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(source)
            torch.cuda._sleep(50_000_000)
            assert_right(runner.run([late.copy_(source)]), MODEL, {"x": x})


def test_enqueue_on_the_current_stream(device):
    engine, x = ingot.build(MODEL, device=device), noise(5, 64)
    context = engine.context(torch.cuda.current_stream().cuda_stream if device == "cuda" else None)
    y = torch.empty(4, 32, device=device)
    context.enqueue({"x": torch.from_numpy(x).to(device)[1:]}, {"y": y})
    assert_right({"y": y.cpu().numpy()}, MODEL, {"x": x[1:]})
    with pytest.raises(ingot.InputError, match="contiguous"):
        context.enqueue({"x": torch.zeros(64, 4, device=device).T}, {"y": y})


def test_enqueue_in_a_captured_graph(device):
    if device != "cuda":
        pytest.skip("CUDA graphs need --device=cuda")
    engine, stream, graph = (
        ingot.build(MODEL, device=device),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    context = engine.context(stream.cuda_stream)
    x, y = torch.ones(4, 64, device=device), torch.empty(4, 32, device=device)
    torch.cuda.synchronize()
    context.enqueue([x], [y])
    context.wait()
    with torch.cuda.graph(graph, stream=stream):
        context.enqueue([x], [y])
    x.copy_(torch.from_numpy(noise(4, 64)))
    graph.replay()
    assert_right({"y": y.cpu().numpy()}, MODEL, {"x": noise(4, 64)})


def test_build_from_a_module(device):
    pytest.importorskip("onnxscript")
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
    free = ({0: "batch"},)
    engine = ingot.build(
        module, example_inputs=torch.randn(2, 3, 9, 9), dynamic_shapes=free, device=device
    )
    assert module.training and engine.inputs[0].shape == ("batch", 3, 9, 9)
    x = torch.randn(5, 3, 9, 9)
    (got,) = engine.run([x]).values()
    torch.testing.assert_close(torch.from_numpy(got), module.eval()(x), atol=0.02, rtol=0)


def test_wrong_exports_are_caught(device):
    pytest.importorskip("onnxscript")
    options = {
        "example_inputs": torch.randn(2, 3),
        "dynamic_shapes": ({0: "batch"},),
        "device": device,
    }
    with pytest.raises(ingot.ModelError, match="does not compute what the module does"):
        ingot.build(Disagreeing(from_batch=1), **options)
    with pytest.warns(UserWarning, match="frozen the free axis 'batch'"):
        ingot.build(Disagreeing(from_batch=3), **options)
