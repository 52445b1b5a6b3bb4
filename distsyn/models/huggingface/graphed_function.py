"""Replays a differentiable function from CUDA graphs, so that a small batch is not bound by kernel launches."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# (hidden_states, indices, weights) -> hidden_states. It must not read a tensor's value on the host.
type GraphableFunction = Callable[[Tensor, Tensor, Sequence[Tensor]], Tensor]


class _CapturedGraphs(NamedTuple):
    """The graphs of one input shape, with the static tensors that they read and write."""

    forward_graph: torch.cuda.CUDAGraph
    backward_graph: torch.cuda.CUDAGraph
    inputs: Tensor
    indices: Tensor
    outputs: Tensor
    output_gradient: Tensor
    input_gradient: Tensor


class GraphCache:
    """Captures a forward and a backward graph for each input shape.

    Unlike `torch.cuda.make_graphed_callables`, all shapes share one memory pool and one gradient buffer, so memory
    does not grow with their number. In return, each forward pass must be followed by its own backward pass.
    """

    def __init__(self) -> None:
        self.graphs: dict[Hashable, _CapturedGraphs] = {}
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()
        self.weight_gradients = torch.empty(0)  # The gradients of all trainable weights, flattened.
        self.forward_count = 0

    def call_function(
        self, function: GraphableFunction, mode: Hashable, inputs: Tensor, indices: Tensor, weights: Sequence[Tensor]
    ) -> Tensor:
        """Return `function(inputs, indices, weights)`.

        Args:
            function: Captured at the first call with these shapes.
            mode: Everything else that determines the function's kernels, such as the dropout rate.
            inputs: The differentiable input.
            indices: An input without a gradient.
            weights: Read in place, so the optimizer must update them in place. All or none are trainable.
        """
        needs_gradient = torch.is_grad_enabled() and (inputs.requires_grad or weights[0].requires_grad)
        key = (mode, inputs.shape, indices.shape, needs_gradient, weights[0].data_ptr())
        if key not in self.graphs:
            # Warming up consumes random numbers, and a resumed run captures at other steps.
            with torch.random.fork_rng([inputs.device]), torch.set_grad_enabled(needs_gradient):
                self.graphs[key] = self._capture_graphs(function, inputs, indices, weights)
        trainable_weights = weights if needs_gradient and weights[0].requires_grad else ()
        return _Replay.apply(self, self.graphs[key], inputs, indices, *trainable_weights)

    def _capture_graphs(
        self, function: GraphableFunction, inputs: Tensor, indices: Tensor, weights: Sequence[Tensor]
    ) -> _CapturedGraphs:
        needs_gradient = torch.is_grad_enabled()
        inputs = inputs.detach().clone().requires_grad_(needs_gradient)
        indices = indices.clone()
        output_gradient = torch.zeros_like(inputs)
        # Aliases keep the capture stream out of the real parameters' gradient accumulators and hooks.
        weights = [nn.Parameter(weight.detach(), weight.requires_grad) for weight in weights]
        trainable_weights = [weight for weight in weights if needs_gradient and weight.requires_grad]
        if trainable_weights and not len(self.weight_gradients):
            self.weight_gradients = weights[0].new_empty(sum(weight.numel() for weight in trainable_weights))

        def run_backward(outputs: Tensor) -> Tensor:
            with torch.autocast("cuda", enabled=False):
                input_gradient, *gradients = torch.autograd.grad(outputs, [inputs, *trainable_weights], output_gradient)
            if gradients:
                torch.cat([gradient.flatten() for gradient in gradients], out=self.weight_gradients)
            return input_gradient

        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):  # Compiles and autotunes, which a capture forbids.
            outputs = function(inputs, indices, weights)
            input_gradient = run_backward(outputs) if needs_gradient else output_gradient
        del outputs

        forward_graph = torch.cuda.CUDAGraph()
        backward_graph = torch.cuda.CUDAGraph()
        # "thread_local" lets the loader thread pin memory during the capture.
        with torch.cuda.graph(forward_graph, self.memory_pool, self.stream, capture_error_mode="thread_local"):
            outputs = function(inputs, indices, weights)
        if needs_gradient:
            with torch.cuda.graph(backward_graph, self.memory_pool, self.stream, capture_error_mode="thread_local"):
                input_gradient = run_backward(outputs)
        return _CapturedGraphs(
            forward_graph, backward_graph, inputs.detach(), indices, outputs.detach(), output_gradient, input_gradient
        )


class _Replay(torch.autograd.Function):
    """Results are copied out of the static tensors, which the next replay overwrites."""

    @staticmethod
    def forward(
        context: Any, cache: GraphCache, graphs: _CapturedGraphs, inputs: Tensor, indices: Tensor, *weights: Tensor
    ) -> Tensor:
        graphs.inputs.copy_(inputs)
        graphs.indices.copy_(indices)
        graphs.forward_graph.replay()
        cache.forward_count += 1
        context.forward_count = cache.forward_count
        context.cache = cache
        context.graphs = graphs
        context.weights = weights
        return graphs.outputs.clone()

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> Any:
        cache = context.cache
        graphs = context.graphs
        if context.forward_count != cache.forward_count:
            raise RuntimeError("A later forward pass overwrote the activations that this backward pass needs.")
        graphs.output_gradient.copy_(output_gradients[0])
        graphs.backward_graph.replay()
        weight_gradients = []
        if context.weights:
            weight_gradients = torch._utils._unflatten_dense_tensors(cache.weight_gradients.clone(), context.weights)
        return None, None, graphs.input_gradient.clone(), None, *weight_gradients
