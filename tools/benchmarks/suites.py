"""The benchmark's stages, most informative first. The calls of one stage start concurrently."""

from collections.abc import Sequence
from importlib.util import find_spec

from detr_plugins.ops.precision import has_native_bf16

from . import (
    attention,
    commands,
    epochs,
    gpu_checks,
    host,
    loader,
    rfdetr_training,
    runtimes,
    steps,
)
from .context import DEVICE, HEADLINE_CONFIG
from .worker import Call

OURS_AND_STOCK = ("ours", "stock")
TWO_STAGE = f"{HEADLINE_CONFIG}_two_stage"
DINO = "dino_r50"
MASK_DINO = "mask_dino_r50"
REAL_TIME = "rtdetr_v2_r18", "dfine_s"
FAMILIES = {  # Each config's key in `steps.CASES`.
    "detr_r50": "usual",
    TWO_STAGE: "usual",
    "anchor_detr_r50": "usual",
    "dn_detr_r50": "usual",
    DINO: "usual",
    "deformable_detr_dpt_tiny": "usual",
    MASK_DINO: "masks",
    "dynamic_detr_r50": "usual",
    "rtdetr_v2_r18": "square",
    "dfine_s": "square",
    "rf_detr_nano": "nano",
    "rf_detr_seg_nano": "nano masks",
}
Stage = tuple[str, list[Call]]  # A suite's name, and the calls.
_LOADER_STAGE: Stage = (
    "loader",
    [
        Call(loader.time_pipelines),
        *(Call(loader.time_large_image, (n,)) for n in ("dfine_l", MASK_DINO)),
    ],
)
_EPOCH_CALLS = [
    Call(epochs.time_epoch, (contender_name, name))
    for name in REAL_TIME
    for contender_name in ("ours", "tuned transformers")
]


def _list_training_steps(
    name: str, cases: str, contenders: Sequence[str] = OURS_AND_STOCK
) -> list[Call]:
    return [
        Call(steps.time_training_step, (contender_name, name, cases))
        for contender_name in contenders
    ]


def _list_real_time_calls(ours: Sequence[str]) -> list[Call]:
    peers = ["transformers", "tuned transformers"] if find_spec("transformers") else []
    contenders = [*ours, *peers]
    calls = []
    for name in REAL_TIME:
        calls += _list_training_steps(name, "square", contenders)
        calls += [
            Call(steps.time_prediction, (contender_name, name, steps.REAL_TIME_SIZE))
            for contender_name in contenders
        ]
    return calls


def _list_runtime_calls() -> list[Call]:
    calls = []
    for name in runtimes.SIZES:
        peers = ["OpenVINO", "ONNX Runtime", *(["tuned transformers"] if name in REAL_TIME else [])]
        calls.append(Call(runtimes.export_and_time_command, (name,)))
        calls.append(Call(runtimes.time_int8, (name,)))
        calls += [
            Call(runtimes.time_predictor, (contender_name, name))
            for contender_name in ("ours exported", *peers, "ours")
        ]
    return calls


def _list_rf_detr_calls() -> list[Call]:
    contenders = ["ours", *(["rfdetr", "rfdetr tuned"] if find_spec("rfdetr") else [])]
    name = "rf_detr_nano"
    size = steps.RF_DETR_NANO_SIZE
    predictions = [
        Call(steps.time_prediction, (contender_name, name, size)) for contender_name in contenders
    ]
    return [*_list_training_steps(name, "nano", contenders), *predictions]


def _list_training_commands(ours: str, peer: str, background: bool) -> list[Call]:
    contenders = [ours, *([peer] if find_spec("rfdetr") else [])]
    function = rfdetr_training.time_training_command
    return [
        Call(function, (contender_name, size), background)
        for size in (4, 32)
        for contender_name in contenders
    ]


def list_mock_gpu_stages() -> list[Stage]:
    calls = [
        Call(host.measure_step, family) for family in {HEADLINE_CONFIG: "usual", **FAMILIES}.items()
    ]
    calls += [Call(host.measure_predictor, (name,)) for name in host.PREDICTOR_CONFIGS]
    calls += [Call(host.measure_feeding, (batch_size,)) for batch_size in (4, 32)]
    calls += [
        Call(host.count_compiled_kernels, (name, FAMILIES[name]))
        for name in host.COMPILED_KERNEL_LIMITS
    ]
    return [("host", [call]) for call in calls]


def list_gpu_stages(brief: bool) -> list[Stage]:
    """List the stages for a GPU. `brief` shortens the commands, to finish in nine minutes."""
    step_count, image_count, short_run_image_count = (
        (1500, 250, 48) if brief else (5000, 1000, None)
    )
    tuned = ["tuned"] if find_spec("deformops") else []
    checks = [
        Call(gpu_checks.run_self_check_in_ddp),
        Call(gpu_checks.check_full_graph_cache),
        Call(gpu_checks.run_gpu_tests),
    ]
    large_batch_calls = [
        Call(gpu_checks.check_short_last_batch),
        *_list_training_steps(HEADLINE_CONFIG, "large", [*OURS_AND_STOCK, *tuned]),
    ]
    other_family_calls = [
        call
        for name in (DINO, TWO_STAGE, "detr_r50")
        for call in _list_training_steps(name, "usual")
    ]
    return [
        # These compile for minutes, so they start first, and measure between the later stages.
        (
            "rf-detr",
            _list_training_commands("ours at one scale", "rfdetr fastest", background=True),
        ),
        (
            "first",
            [*checks, *_list_training_steps(HEADLINE_CONFIG, "usual", [*OURS_AND_STOCK, *tuned])],
        ),
        ("train", [Call(commands.time_mim_train_step, (step_count,))]),
        *(
            ("rf-detr", [call])
            for call in _list_training_commands("ours", "rfdetr", background=False)
        ),
        ("families", [Call(gpu_checks.check_family, family) for family in FAMILIES.items()]),
        (
            "steps",
            [
                *other_family_calls,
                *(
                    Call(steps.time_prediction, (contender_name, HEADLINE_CONFIG))
                    for contender_name in OURS_AND_STOCK
                ),
            ],
        ),
        ("steps", large_batch_calls),
        (
            "steps",
            [
                *(
                    Call(steps.time_backbone, (contender_name,))
                    for contender_name in OURS_AND_STOCK
                ),
                Call(attention.time_attention),
            ],
        ),
        (
            "steps",
            [
                *_list_training_steps(HEADLINE_CONFIG, "odd"),
                *_list_training_steps("detr_r50_dc5", "usual"),
            ],
        ),
        (
            "steps",
            [
                *_list_training_steps(HEADLINE_CONFIG, "large", ["hooked"]),
                *_list_training_steps(DINO, "large", ["hooked", "stock"]),
            ],
        ),
        ("real-time", _list_real_time_calls(["ours"])),
        ("rf-detr", _list_rf_detr_calls()),
        ("masks", _list_training_steps(MASK_DINO, "masks")),
        ("inference", [Call(commands.time_inference_commands, (image_count,))]),
        ("short", [Call(commands.time_short_run, (short_run_image_count,))]),
        *([] if brief else [_LOADER_STAGE, *(("epochs", [call]) for call in _EPOCH_CALLS)]),
    ]


def list_cpu_stages() -> list[Stage]:
    """List one call in each stage, as a call needs every core and much of the memory."""
    contenders = (
        [*OURS_AND_STOCK, "tuned", "ours fp32"] if has_native_bf16(DEVICE) else OURS_AND_STOCK
    )
    calls = [
        *_list_training_steps(HEADLINE_CONFIG, "usual", [*contenders, "hooked"]),
        *(
            Call(steps.time_prediction, (contender_name, HEADLINE_CONFIG))
            for contender_name in contenders
        ),
        *_list_training_steps(DINO, "usual", contenders),
        *_list_training_steps("detr_r50", "usual", contenders),
        *_list_training_steps(HEADLINE_CONFIG, "odd"),
        Call(attention.time_attention),
    ]
    return [
        *(("steps", [call]) for call in calls),
        *(
            ("real-time", [call])
            for call in _list_real_time_calls(
                [
                    contender_name
                    for contender_name in contenders
                    if contender_name.startswith("ours")
                ]
            )
        ),
        *(("rf-detr", [call]) for call in _list_rf_detr_calls()),
        *(("masks", [call]) for call in _list_training_steps(MASK_DINO, "masks", contenders[:3])),
        _LOADER_STAGE,
        *(("runtimes", [call]) for call in _list_runtime_calls()),
        *(("epochs", [call]) for call in _EPOCH_CALLS),
        ("train", [Call(commands.time_mim_train_step, (12,))]),
        ("inference", [Call(commands.time_inference_commands, (8,))]),
        ("short", [Call(commands.time_short_run, (2,))]),
    ]
