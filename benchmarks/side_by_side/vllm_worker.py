"""What the race adds to vLLM's worker. Only the process of vLLM's core imports this."""

from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.v1.sample.ops import topk_topp_triton

from benchmarks.side_by_side.step_trace import StepTrace

# Compiling kernels that the race never runs would be half of a start: the one for top-k and top-p, and most forms of
# the delta rule's prefill. The race warms up each of its own cases.
topk_topp_triton.is_supported = lambda _vocabulary: False
QwenGatedDeltaNetAttention._warmup_prefill_kernels = lambda *_: None


class Tracing:
    """vLLM mixes this into its worker."""
    def start_step_trace(self, steps):
        trace = self._step_trace = StepTrace(steps)

        def execute_model(scheduler_output, *args, **options):
            if tokens := scheduler_output.total_num_scheduled_tokens:
                trace.before_step(tokens)
            return type(self).execute_model(self, scheduler_output, *args, **options)

        self.execute_model = execute_model

    def step_trace_result(self):
        return self._step_trace.result()
