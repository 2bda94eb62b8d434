import pytest

from rlhf.generators.transfer import expandable_segments_variable

CUDA, HIP, NEWER = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
ON = "expandable_segments:True"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({NEWER: "garbage_collection_threshold:0.5, expandable_segments : True"}, NEWER),
        ({HIP: f"roundup_power2_divisions:[64:8,>:1],{ON}"}, HIP),
        ({CUDA: "expandable_segments:False"}, None),
        ({CUDA: f"{ON},expandable_segments:False"}, None),
        ({CUDA: "max_split_size_mb:128", NEWER: ON}, None),
        ({CUDA: ON, NEWER: "expandable_segments:False"}, CUDA),
    ],
)
def test_the_allocators_variables_are_read_as_torch_reads_them(environment, expected):
    assert expandable_segments_variable(environment) == expected
