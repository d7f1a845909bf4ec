"""Counting, on a small program in the form that XLA gives for a GPU."""

from ascua.bench.plan.collectives import Collective, collectives_of
from ascua.bench.plan.launches import Launch, launches_of, submissions_of

PROGRAM = """HloModule step

FileNames
1 "/somewhere/ascua/model/experts.py"

FileLocations
1 {file_name_id=1 function_name_id=1 line=27 end_line=28 column=8 end_column=32}

StackFrames
5 {file_location_id=1 parent_frame_id=1}

%fused (p: bf16[8]) -> bf16[8] {
  %p = bf16[8]{0} parameter(0)
  ROOT %sum = bf16[8]{0} all-reduce(%p)
}

%wrapped (p: bf16[8]) -> bf16[8] {
  %p = bf16[8]{0} parameter(0)
  ROOT %kernel = bf16[8]{0} fusion(%p), calls=%fused, backend_config={"kind":"__triton_collective"}
}

%layer (p: bf16[8]) -> bf16[8] {
  %p = bf16[8]{0} parameter(0)
  %a = bf16[8]{0} custom-call(%p), custom_call_target="mosaic_gpu_v2", metadata={op_name="f/mm/call" stack_frame_id=5}
  %b = bf16[8]{0} async-start(%a), calls=%wrapped, metadata={op_name="f/psum"}, backend_config={"__triton_collective"}
  %c = bf16[8]{0} async-done(%b)
  ROOT %d = bf16[8]{0} bitcast(%c)
}

%period (p: bf16[8]) -> bf16[8] {
  %p = bf16[8]{0} parameter(0)
  %inner = bf16[8]{0} while(%p), body=%layer, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %moved = bf16[8]{0} copy(%inner)
}

ENTRY %main (q: bf16[8]) -> bf16[64] {
  %q = bf16[8]{0} parameter(0)
  %outer = bf16[8]{0} while(%q), body=%period, backend_config={"known_trip_count":{"n":"20"}}
  ROOT %all = bf16[64]{0} all-gather(%outer)
}
"""
LOOPS = """
001: kWhile
condition:
    002: kCustomKernel
  body:
    003: kWhile
    condition:
        004: kCustomKernel
      body:
        000: kCommandBuffer
            005: kCustomCall
        006: kAsyncStart
            007: kCollectiveKernel
        008: kAsyncDone
    009: kCopy
010: kAllGather
"""


def test_launches_are_named_and_counted_through_loops():
    assert launches_of(PROGRAM) == [
        Launch("pallas", "mm", "bf16[8]", 60, "model/experts.py:27", starts_early=False, scope="f"),
        Launch("collective", "psum", "bf16[8]", 60, "", scope="f"),
        Launch("xla", "moved", "bf16[8]", 20, ""),
        Launch("collective", "all-gather", "bf16[64]", 1, ""),
    ]


def test_a_kernel_that_asks_for_dependent_launch_starts_early():
    early = PROGRAM.replace(
        "stack_frame_id=5}", r'stack_frame_id=5}, backend_config={module = "\00mosaic_gpu.uses_pdl"}'
    )
    assert [each.starts_early for each in launches_of(early)] == [True, None, None, None]


def test_xlas_own_all_reduce_is_told_from_a_call_of_nccl():
    assert collectives_of(PROGRAM) == [Collective("all-reduce", 16, 60, "XLA"), Collective("all-gather", 128, 1)]


def test_the_host_submits_a_loop_turn_by_turn_and_a_graph_once():
    assert submissions_of(PROGRAM, LOOPS) == 20 * (1 + 3 * 3 + 1) + 1
    assert submissions_of(PROGRAM, "000: kCommandBuffer" + LOOPS.replace("\n", "\n    ")) == 1
