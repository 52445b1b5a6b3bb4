"""The Triton kernels against the literal equations: on a GPU, or else in Triton's interpreter."""

import copy
import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from distsyn.data.batch import move_to_device, pack_trees
from distsyn.models.bilm import BOUNDARY, BiLMShape
from distsyn.models.encoders import BiLSTMConfig, CommunicationConfig, DSEConfig, GCNConfig, TreeLSTMConfig
from distsyn.models.heads import softmax
from distsyn.models.heads.esim import ESIM
from distsyn.models.heads.softmax import sum_cross_entropy
from distsyn.models.layers import kernels, lstm, tree_lstm
from distsyn.models.layers.lstm import RaggedBiLSTM, RaggedLSTM, run_opposite_directions
from distsyn.objectives.bilm import UNKNOWN, BidirectionalLM, BiLMConfig
from tests.models import literal_equations
from tests.support import assert_same_values_and_gradients

CUDA = torch.device("cuda")
MIN_SHARED_MEMORY_BYTES = 99 * 1024  # Per block, on compute capability 8.6 and 8.9.
FORESTS = [[2, 0, 2, 2, 3], [0], [0, 0, 1], [0] + [1] * 17]  # The last has more leaves than a tile has rows.


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """A device on which the layers launch their kernels."""
    torch.manual_seed(0)
    if request.param == "cuda":
        monkeypatch.setattr(kernels, "is_usable", lambda *arguments: True)
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # Its TF32 products are too imprecise a reference.
        return CUDA
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    from triton import JITFunction

    # TRITON_INTERPRET=1 does the same, but only if it is set before Triton is imported.
    functions = {}

    def interpret_function(function):
        return functions.setdefault(function.fn, interpreter.InterpretedFunction(function.fn))

    def call_device_function(function, *args, **kwargs):
        patches = interpreter._patch_lang(function.fn)  # Triton's own call never undoes these, which breaks compiling.
        try:
            return interpret_function(function).rewrite()(*args, **kwargs)
        finally:
            patches.restore()

    monkeypatch.setattr(JITFunction, "run", lambda self, *args, **kwargs: interpret_function(self).run(*args, **kwargs))
    monkeypatch.setattr(JITFunction, "__call__", call_device_function)
    monkeypatch.setattr(kernels, "is_usable", lambda *arguments: True)
    return torch.device("cpu")


def build_encoder_inputs(config, forests, device, input_size=4):
    encoder = config.build(input_size, 3).to(device)
    for name, weight in encoder.named_parameters():  # Weights that start at zero would hide a dropped term.
        if not name.endswith("relations.weight"):
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    words = pack_trees(list(map(np.array, forests)), [np.ones(len(heads), int) for heads in forests])
    vectors = torch.randn(len(words.heads), input_size, device=device, requires_grad=True)
    return encoder, vectors, move_to_device(words, device)


@pytest.mark.parametrize("lengths", [[1], [3, 1, 4]])
def test_bilstm_kernel_matches_equations(device, lengths):
    layer = RaggedBiLSTM(3, 18).to(device)  # Two blocks of hidden units, the second padded.
    rows = torch.randn(sum(lengths), 3, device=device, requires_grad=True)
    expected = torch.cat([literal_equations.run_bilstm(list(part), layer.lstm) for part in rows.split(lengths)])
    assert_same_values_and_gradients(layer(rows, lengths), expected, [rows, *layer.parameters()])


def test_tree_lstm_kernel_matches_equations(device):
    encoder, vectors, words = build_encoder_inputs(TreeLSTMConfig(hidden_size=18, layers=1, dropout=0), FORESTS, device)
    expected = [
        state
        for part, heads in zip(vectors.split(words.lengths), FORESTS, strict=True)
        for state in literal_equations.run_tree_layers(encoder.layers, list(part), heads)
    ]
    inputs = [vectors, *encoder.parameters()]
    assert_same_values_and_gradients(encoder(vectors, words).words, torch.stack(expected), inputs, 1e-4)


def test_communication_through_kernels_matches_equations(device):
    forests = [[2, 0, 2], [0]]
    config = CommunicationConfig(hidden_size=18 if device.type == "cuda" else 3, steps=1, dropout=0)
    encoder, vectors, words = build_encoder_inputs(config, forests, device)
    sentences = zip(vectors.split(words.lengths), forests, strict=True)
    expected = torch.cat(
        [literal_equations.run_communication(encoder, list(part), heads, 1) for part, heads in sentences]
    )
    assert_same_values_and_gradients(encoder(vectors, words).words, expected, [vectors, *encoder.parameters()], 1e-4)


@pytest.mark.parametrize("lengths", [[1], [3, 1, 4]])
def test_projected_lstm_kernel_matches_equations(device, lengths):
    layers = nn.ModuleList(RaggedLSTM(3, 5, projection_size=2) for _ in range(2)).to(device)
    rows = torch.randn(2, sum(lengths), 3, device=device, requires_grad=True)
    forward_weights, backward_weights = (layer.lstm.all_weights[0] for layer in layers)
    expected = [literal_equations.run_lstm(part, forward_weights) for part in rows[0].split(lengths)]
    expected += [literal_equations.run_lstm(part.flip(0), backward_weights).flip(0) for part in rows[1].split(lengths)]
    actual = torch.cat(run_opposite_directions(list(layers), list(rows), lengths))
    assert_same_values_and_gradients(actual, torch.cat(expected), [rows, *layers.parameters()])


@pytest.mark.parametrize("shape", [(0, 5), (3, 1), (2, 5000)])
def test_cross_entropy_kernel_matches_torch(device, shape):
    logits = (9 * torch.randn(shape, device=device)).requires_grad_()
    labels = torch.randint(shape[1], shape[:1], device=device)
    expected = nn.functional.cross_entropy(logits, labels, reduction="sum")
    assert_same_values_and_gradients(sum_cross_entropy(logits, labels), expected, [logits])


@pytest.mark.parametrize(
    ("compare", "sizes"),
    [
        (lstm._compare_forest_kernel, (3, True)),
        (lstm._compare_projected_kernel, (3, 2)),
        (tree_lstm._compare_kernel, (3,)),
        (softmax._compare_kernel, (torch.float32,)),
    ],
)
def test_run_time_check_passes_in_inference_mode_and_preserves_random_state(device, monkeypatch, compare, sizes):
    monkeypatch.setattr(kernels, "_validate_device", lambda device: None)
    monkeypatch.setattr(lstm, "CHECK_LENGTHS", [2, 1])
    monkeypatch.setattr(tree_lstm, "CHECK_WORD_COUNT", 3)
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        assert kernels._check_kernel(device, torch.float32, compare, sizes)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_wait_for_a_missing_program_ends_in_nan(device, monkeypatch):
    from triton.language import constexpr

    from distsyn.models.layers.kernels import group_counters

    monkeypatch.setattr(group_counters, "MAX_POLL_COUNT", constexpr(3))
    cell = tree_lstm.TreeLSTMCell(3).to(device)
    schedule = cell.build_schedule(move_to_device(pack_trees([np.array([0])], [np.array([1])]), device))
    schedule.group_sizes.add_(1)
    assert cell.bind_schedule(schedule)(torch.zeros(1, 24, device=device)).isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float16), (90, torch.bfloat16)])
def test_kernels_compile_for_gpus_at_the_papers_sizes(monkeypatch, capability, dtype):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    if torch.cuda.is_available():
        pytest.skip("the GPU tests compile the kernels")
    compiled_kernels = {}
    run_kernel = triton.JITFunction.run

    def compile_without_launch(kernel, *args, warmup, **kwargs):
        compiled_kernels[kernel.fn.__name__] = run_kernel(kernel, *args, warmup=True, **kwargs)

    offline_driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one compiler for each device index.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", offline_driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_without_launch)
    monkeypatch.setattr(kernels, "is_usable", lambda *arguments: True)
    rows = torch.zeros(3, 8, dtype=dtype, requires_grad=True)
    projected_layers = [RaggedLSTM(8, 4096, projection_size=8).to(dtype)] * 2
    outputs = [
        RaggedBiLSTM(8, 350).to(dtype)(rows, [1, 2]),
        *run_opposite_directions(projected_layers, [rows, rows], [1, 2]),
        sum_cross_entropy(rows, torch.zeros(3, dtype=torch.int64)),
    ]
    sum(output.sum() for output in outputs).backward()
    assert len(compiled_kernels) == 6
    assert max(kernel.metadata.shared for kernel in compiled_kernels.values()) <= MIN_SHARED_MEMORY_BYTES


def fail_to_compile(device):
    raise RuntimeError("Failed to find C compiler.\nA second line.")


def compute_wrong_gradient(device):
    leaf = torch.ones(3, requires_grad=True)
    return kernels.Comparison(leaf * leaf, leaf.clone(), [leaf])


@pytest.mark.parametrize(
    ("compare", "reason"), [(fail_to_compile, "C compiler."), (compute_wrong_gradient, "relative error of 1")]
)
def test_failed_check_falls_back_with_one_log_line(monkeypatch, caplog, compare, reason):
    monkeypatch.setattr(kernels, "_validate_device", lambda device: None)
    monkeypatch.setattr(kernels, "_failed_devices", set())
    monkeypatch.setattr(kernels, "log", logging.getLogger(__name__))
    for dtype in (torch.float32, torch.bfloat16):
        assert not kernels._check_kernel(torch.device("cpu"), dtype, compare, ())
    (message,) = caplog.messages
    assert message.endswith(reason)


def build_encoder_step(config, device):
    """Return a model at the papers' sizes and a function that computes its output."""
    generator = np.random.default_rng(0)
    forests = [generator.integers(np.arange(1, length + 1)).tolist() for length in generator.integers(1, 80, 32)]
    encoder, vectors, words = build_encoder_inputs(config, forests, device, input_size=300)
    return encoder, lambda model: model(vectors, words).sentences


def build_esim_step(device):
    states = torch.randn(20, 8, device=device)
    return ESIM(8, 512, 3).to(device), lambda model: model(states, [3, 8, 1, 8])


def build_bilm_step(device):
    words = [BOUNDARY, UNKNOWN, *map(str, range(12_000))]
    shape = BiLMShape(filters=(8, 8, 16), width=64, dropout=0)
    bilm = BidirectionalLM(BiLMConfig(shape=shape), words, [1] * len(words)).to(device)
    word_ids = np.random.default_rng(0).integers(len(words), size=47)
    distinct_words = [words[word_id] for word_id in word_ids]
    batch = move_to_device(bilm.collate_words(distinct_words, np.arange(47), word_ids, [20, 20, 7]), device)
    return bilm, lambda model: model(batch)


STEP_BUILDERS = {
    "dse": lambda device: build_encoder_step(DSEConfig(hidden_size=512, dropout=0), device),
    "bilstm": lambda device: build_encoder_step(BiLSTMConfig(hidden_size=350, pooling="attention", dropout=0), device),
    "gcn": lambda device: build_encoder_step(GCNConfig(dropout=0), device),
    "communication": lambda device: build_encoder_step(CommunicationConfig(steps=2, dropout=0), device),
    "esim": build_esim_step,
    "bilm": build_bilm_step,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STEP_BUILDERS)
def test_step_reads_no_tensor_value(name):
    """Tensors on the meta device have no values, so reading one raises."""
    model, compute_output = STEP_BUILDERS[name](torch.device("meta"))
    compute_output(model).sum().backward()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", STEP_BUILDERS)
def test_gpu_step_never_synchronizes(name):
    model, compute_output = STEP_BUILDERS[name](CUDA)
    try:
        for mode in ("default", "error"):  # The first step compiles the kernels.
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", torch.bfloat16):
                output = compute_output(model)
            output.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05), (torch.float16, 0.02)])
@pytest.mark.parametrize("name", ["dse", "communication", "bilm"])
def test_full_size_kernels_match_fp32_fallback(name, dtype, tolerance, monkeypatch):
    def compute_output_and_gradients(model, dtype):
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            output = compute_output(model).float()
        (output * torch.linspace(1, 2, output.numel(), device=CUDA).view_as(output)).sum().backward()
        return output, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])

    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, compute_output = STEP_BUILDERS[name](CUDA)
    reference_model = copy.deepcopy(model).to(CUDA)
    actual_tensors = compute_output_and_gradients(model, dtype)
    assert not kernels._failed_devices
    monkeypatch.setattr(kernels, "is_usable", lambda *arguments: False)
    expected_tensors = compute_output_and_gradients(reference_model, torch.float32)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        relative_error = ((actual - expected).norm() / expected.norm()).item()
        print(f"{name} in {dtype}: relative error {relative_error:.1e}")
        assert relative_error < tolerance
