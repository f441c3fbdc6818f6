"""Building the library that replaces CUDA's driver, runtime and cuBLAS."""

import hashlib
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("cuda_shim.c")
LIBRARY = "libcuda.so.1"
SITE_PACKAGES = Path(find_spec("torch").origin).parents[1]
CUDA_HEADERS = SITE_PACKAGES / "nvidia/cu13/include"
TRITON_BACKEND = SITE_PACKAGES / "triton/backends/nvidia"
# The compute capability and the memory in MiB.
GPUS = {"T4": (75, 15_000), "H100": (90, 80_000)}


def find_missing_requirement():
    """Return what the build needs and this machine lacks, or None."""
    if not (CUDA_HEADERS.is_dir() and TRITON_BACKEND.is_dir()):
        return "torch's Linux build for CUDA 13, with Triton"
    return next((program for program in ("gcc", "nm") if not shutil.which(program)), None)


def _list_symbols(*arguments):
    output = subprocess.check_output(["nm", *arguments], text=True)
    return {line.split()[-1].partition("@")[0] for line in output.splitlines() if line}


def _list_cuda_functions():
    """Return every CUDA function that torch, torchvision or Triton links to or looks up."""
    torch_libraries = SITE_PACKAGES / "torch/lib"
    libraries = [
        *torch_libraries.glob("lib*cuda*.so"),
        torch_libraries / "libtorch_python.so",
        torch_libraries / "libcaffe2_nvrtc.so",
        *SITE_PACKAGES.glob("torchvision/*.so"),
    ]
    linked = _list_symbols("--dynamic", "--undefined-only", *libraries)
    names = {name for name in linked if re.match(r"(__)?cu(da|blas|(?!File)[A-Z])", name)}
    allocator = (torch_libraries / "libc10_cuda.so").read_bytes()
    names |= {name.decode() for name in re.findall(rb"\0((?:cu[A-Z]|nvml)\w+)(?=\0)", allocator)}
    names |= set(re.findall(r"\bcu[A-Z]\w+", (TRITON_BACKEND / "driver.c").read_text()))
    return names | {"cuInit", "cuCtxPushCurrent_v2"}


def _compile_library(directory):
    """Functions that `SOURCE` does not define return success and do nothing."""
    shim, stubs = directory / "shim.o", directory / "stubs.c"
    includes = [f"-I{CUDA_HEADERS}", f"-I{TRITON_BACKEND / 'include'}"]
    subprocess.check_call(["gcc", "-O1", "-w", "-fPIC", "-c", SOURCE, *includes, "-o", shim])
    names = sorted(_list_cuda_functions() - _list_symbols("--defined-only", shim))
    stubs.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in names))
    options = ["-w", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", "-ldl"]
    subprocess.check_call(["gcc", shim, stubs, *options, "-o", directory / LIBRARY])
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (directory / alias).symlink_to(LIBRARY)


def build_library():
    """Return the library's directory, which is cached for each source and torch release."""
    key = hashlib.sha256(SOURCE.read_bytes() + version("torch").encode()).hexdigest()[:12]
    directory = Path(tempfile.gettempdir(), f"detr-plugins-mock-gpu-{key}")
    if not directory.exists():
        with tempfile.TemporaryDirectory() as scratch:
            build_directory = Path(scratch, "build")
            build_directory.mkdir()
            _compile_library(build_directory)
            with suppress(OSError):  # Another process has finished the same build.
                build_directory.rename(directory)
    return directory


def get_environment(gpu="H100", memory_mib=None):
    """Return the variables under which a new process sees the mock GPU."""
    directory = build_library()
    capability, default_memory_mib = GPUS[gpu]
    return {
        "LD_PRELOAD": str(directory / LIBRARY),
        "LD_LIBRARY_PATH": str(directory),
        "TRITON_LIBCUDA_PATH": str(directory),
        "MOCK_GPU_CAPABILITY": str(capability),
        "MOCK_GPU_MEMORY_MIB": str(memory_mib or default_memory_mib),
    }
