// CUDA's driver, runtime and cuBLAS for the mock GPU. Kernels do nothing, device memory is address
// space that is never touched, and calls are counted. build.py adds a stub for every other function.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define INCREMENT(counter) __atomic_add_fetch(&counter, 1, __ATOMIC_RELAXED)
#define CAPABILITY atol(getenv("MOCK_GPU_CAPABILITY"))
#define TOTAL_BYTES (atol(getenv("MOCK_GPU_MEMORY_MIB")) << 20)
#define PAGE_BYTES (2ul << 20)
#define CUDA_VERSION 13020

// Counters, which runtime.get_count reads.
long launches;           // Kernels, copies and fills.
long captured_launches;  // Those that became part of a graph.
long graph_launches;
long synchronizations;   // The host waited for a stream, the device or the latest graph launch.
long illegal_calls;      // Errors on a real GPU, and replays that read changed host memory.
long device_to_host_bytes;

static void report_illegal_call(const char *message) {
  INCREMENT(illegal_calls);
  fprintf(stderr, "Mock GPU: %s\n", message);
}

// ---- Handles. Each points to one `long`, in which an event stores its position.

#define CREATES_HANDLE(name) \
  int name(void **handle) { return *handle = calloc(1, sizeof(long)), 0; }
CREATES_HANDLE(__cudaGetKernel)
CREATES_HANDLE(cuDevicePrimaryCtxRetain)
CREATES_HANDLE(cuModuleGetFunction)
CREATES_HANDLE(cuModuleLoad)
CREATES_HANDLE(cuModuleLoadData)
CREATES_HANDLE(cuModuleLoadDataEx)
CREATES_HANDLE(cublasCreate_v2)
CREATES_HANDLE(cublasLtMatmulDescCreate)
CREATES_HANDLE(cublasLtMatmulPreferenceCreate)
CREATES_HANDLE(cublasLtMatrixLayoutCreate)
CREATES_HANDLE(cudaEventCreate)
CREATES_HANDLE(cudaEventCreateWithFlags)
CREATES_HANDLE(cudaStreamCreate)
CREATES_HANDLE(cudaStreamCreateWithFlags)
CREATES_HANDLE(cudaStreamCreateWithPriority)
CREATES_HANDLE(cudaUserObjectCreate)

// ---- The device

#define RETURNS_INT(name, value) \
  int name(int *result) { return *result = value, 0; }
RETURNS_INT(cuCtxGetDevice, 0)
RETURNS_INT(cuDeviceGet, 0)
RETURNS_INT(cuDriverGetVersion, CUDA_VERSION)
RETURNS_INT(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2)
RETURNS_INT(cudaDriverGetVersion, CUDA_VERSION)
RETURNS_INT(cudaGetDevice, 0)
RETURNS_INT(cudaGetDeviceCount, 1)
RETURNS_INT(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 2)
RETURNS_INT(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
RETURNS_INT(cudaRuntimeGetVersion, CUDA_VERSION)
RETURNS_INT(nvmlDeviceGetCount_v2, 1)
RETURNS_INT(nvmlSystemGetCudaDriverVersion_v2, CUDA_VERSION)

static int get_shared_memory_bytes(void) { return CAPABILITY == 75 ? 65536 : 232448; }
static int get_multiprocessor_count(void) { return CAPABILITY == 75 ? 40 : 132; }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .major = CAPABILITY / 10,
      .minor = CAPABILITY % 10,
      .totalGlobalMem = TOTAL_BYTES,
      .warpSize = 32,
      .multiProcessorCount = get_multiprocessor_count(),
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = CAPABILITY == 75 ? 1024 : 2048,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .maxBlocksPerMultiProcessor = 16,
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = get_shared_memory_bytes(),
      .sharedMemPerMultiprocessor = get_shared_memory_bytes() + 1024,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .l2CacheSize = 6 << 20,
      .memoryBusWidth = 384,
  };
  sprintf(properties->name, "Mock GPU sm_%ld", CAPABILITY);
  return 0;
}

static int get_attribute(int attribute) {
  struct cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, 0);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return properties.major;
    case cudaDevAttrComputeCapabilityMinor: return properties.minor;
    case cudaDevAttrMultiProcessorCount: return properties.multiProcessorCount;
    case cudaDevAttrWarpSize: return properties.warpSize;
    case cudaDevAttrMaxSharedMemoryPerBlock: return properties.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return properties.sharedMemPerBlockOptin;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return properties.regsPerBlock;
    case cudaDevAttrMaxThreadsPerBlock: return properties.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return properties.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return properties.maxGridSize[0];
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return properties.maxGridSize[1];
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1000000;
    case cudaDevAttrGlobalMemoryBusWidth: return properties.memoryBusWidth;
    case 128: return 0;  // The driver's CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED.
    default: return 1;
  }
}

int cudaDeviceGetAttribute(int *value, int attribute) { return *value = get_attribute(attribute), 0; }
int cuDeviceGetAttribute(int *value, int attribute) { return *value = get_attribute(attribute), 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
int cuCtxGetCurrent(void **context) { return *context = &launches, 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) { return *flags = 0, *active = 1, 0; }
int nvmlDeviceGetComputeRunningProcesses(void *device, int *count) { return *count = 0, 0; }

int cuFuncGetAttribute(int *value, int attribute) {
  enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
  *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : attribute == NUM_REGS ? 32 : 0;
  return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = CAPABILITY, .binaryVersion = CAPABILITY};
  return 0;
}

const char *cudaGetErrorName(int error) { return "mockGpuError"; }
const char *cudaGetErrorString(int error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "operation not permitted when stream is capturing";
}
int cuGetErrorString(int error, const char **text) { return *text = cudaGetErrorString(error), 0; }

static int succeed(void) { return 0; }
int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags, int *status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: succeed;
  if (status) *status = 0;
  return 0;
}

// ---- Memory

static struct { char *start; size_t size; enum cudaMemoryType type; } mappings[1 << 16];
static int mapping_count;
static long used_bytes;

static void *map_memory(size_t size, enum cudaMemoryType type) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = mmap(NULL, size + PAGE_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return NULL;
  start += -(uintptr_t)start % PAGE_BYTES;
  mappings[INCREMENT(mapping_count) - 1] = (typeof(*mappings)){start, size, type};
  return start;
}

static enum cudaMemoryType get_memory_type(const char *pointer) {
  for (int index = 0; index < mapping_count; index++)
    if (pointer >= mappings[index].start && pointer < mappings[index].start + mappings[index].size)
      return mappings[index].type;
  return cudaMemoryTypeUnregistered;
}

static int reserve_bytes(size_t size) {
  if (used_bytes + (long)size > TOTAL_BYTES) return cudaErrorMemoryAllocation;
  used_bytes += size;
  return 0;
}

int cudaMalloc(void **pointer, size_t size) {
  return reserve_bytes(size) ?: (*pointer = map_memory(size, cudaMemoryTypeDevice), 0);
}

int cudaFree(void *pointer) {
  for (int index = 0; pointer && index < mapping_count; index++)
    if (mappings[index].start == pointer) {
      used_bytes -= mappings[index].size;
      munmap(pointer, mappings[index].size);
      mappings[index] = (typeof(*mappings)){0};
    }
  return 0;
}

int cudaHostAlloc(void **pointer, size_t size) { return *pointer = map_memory(size, cudaMemoryTypeHost), 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { return *total = TOTAL_BYTES, *free = *total - used_bytes, 0; }
int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) { return *value = pointer, 0; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, char *pointer) {
  *attributes = (struct cudaPointerAttributes){.type = get_memory_type(pointer)};
  if (attributes->type != cudaMemoryTypeUnregistered) attributes->devicePointer = pointer;
  return 0;
}

// Expandable segments. An allocation's handle is its size.
int cuMemGetAllocationGranularity(size_t *size) { return *size = PAGE_BYTES, 0; }
int cuMemCreate(size_t *handle, size_t size) { return *handle = size, reserve_bytes(size); }
int cuMemRelease(size_t handle) { return used_bytes -= handle, 0; }
int cuMemAddressReserve(void **pointer, size_t size) {
  *pointer = map_memory(size, cudaMemoryTypeDevice);
  return *pointer ? 0 : cudaErrorMemoryAllocation;
}

// ---- Graphs. A graph's handle is the number of its capture.

static void *capturing_stream;
static long capture_number;
// Pinned memory that a graph copies to the device, with its content at the time of the capture.
static struct { void *source, *content; size_t size; long graph; } host_reads[4096];
static int host_read_count;

static int is_capturing(void *stream) { return capturing_stream && stream == capturing_stream; }

int cudaStreamBeginCapture(void *stream) { return capturing_stream = stream, capture_number++, 0; }
int cudaStreamEndCapture(void *stream, long *graph) { return capturing_stream = NULL, *graph = capture_number, 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = is_capturing(stream), 0; }
int cuStreamIsCapturing(void *stream, int *status) { return *status = is_capturing(stream), 0; }
int cudaGraphInstantiate(long *executable, long graph) { return *executable = graph, 0; }
int cudaGraphInstantiateWithFlags(long *executable, long graph) { return *executable = graph, 0; }
int cudaGraphGetNodes(long graph, void *nodes, size_t *count) { return *count = 1, 0; }

int cudaStreamGetCaptureInfo(void *stream, int *status, long *id, long *graph, void *nodes, void *edges, size_t *count) {
  *status = is_capturing(stream);
  if (id) *id = capture_number;
  if (graph) *graph = capture_number;
  if (count) *count = 0;
  return 0;
}

int cudaGraphLaunch(long graph) {
  INCREMENT(graph_launches);
  for (typeof(*host_reads) *read = host_reads; read < host_reads + host_read_count; read++)
    if (read->graph == graph && memcmp(read->source, read->content, read->size))
      report_illegal_call("A replay reads pinned memory that has changed since its capture.");
  return 0;
}

// ---- Synchronization

static int synchronize(void) {
  INCREMENT(synchronizations);
  if (!capturing_stream) return 0;
  report_illegal_call("The host synchronizes during a capture.");
  return cudaErrorStreamCaptureUnsupported;
}

int cudaDeviceSynchronize(void) { return synchronize(); }
int cudaStreamSynchronize(void *stream) { return capturing_stream && !is_capturing(stream) ? 0 : synchronize(); }
int cudaEventRecord(long *event) { return *event = graph_launches, 0; }
int cudaEventRecordWithFlags(long *event) { return cudaEventRecord(event); }
// Waiting for an event that precedes the latest graph launch leaves the GPU busy, and is not counted.
int cudaEventSynchronize(long *event) { return *event == graph_launches && !capturing_stream ? synchronize() : 0; }
int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 5, 0; }

// ---- Launches

typedef struct { unsigned x, y, z; } Dimensions;
typedef struct { Dimensions grid, block; size_t shared_bytes; void *stream; } LaunchConfig;
static __thread LaunchConfig pushed_config;

static int launch(void *stream) {
  INCREMENT(launches);
  if (is_capturing(stream)) INCREMENT(captured_launches);
  else if (capturing_stream) report_illegal_call("A kernel is launched outside the capturing stream.");
  return 0;
}

static int launch_grid(Dimensions grid, void *stream) {
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535)
    report_illegal_call("A kernel's grid is empty or too large.");
  return launch(stream);
}

int __cudaPushCallConfiguration(Dimensions grid, Dimensions block, size_t shared_bytes, void *stream) {
  pushed_config = (LaunchConfig){grid, block, shared_bytes, stream};
  return 0;
}

int __cudaPopCallConfiguration(Dimensions *grid, Dimensions *block, size_t *shared_bytes, void **stream) {
  *grid = pushed_config.grid;
  *block = pushed_config.block;
  *shared_bytes = pushed_config.shared_bytes;
  *stream = pushed_config.stream;
  return 0;
}

#define LAUNCHES_KERNEL(name)                                                                              \
  int name(void *kernel, Dimensions grid, Dimensions block, void *arguments, size_t bytes, void *stream) { \
    return launch_grid(grid, stream);                                                                      \
  }
LAUNCHES_KERNEL(cudaLaunchKernel)
LAUNCHES_KERNEL(__cudaLaunchKernel)
int cudaLaunchKernelExC(cudaLaunchConfig_t *config) { return launch(config->stream); }
int cudaMemsetAsync(void *pointer, int value, size_t size, void *stream) { return launch(stream); }

int cuLaunchKernel(void *kernel, unsigned x, unsigned y, unsigned z, int block_x, int block_y, int block_z,
                   int shared_bytes, void *stream) {
  return launch_grid((Dimensions){x, y, z}, stream);
}

int cuLaunchKernelEx(struct { Dimensions grid, block; unsigned shared_bytes; void *stream; } *config) {
  return launch_grid(config->grid, config->stream);
}

// Whatever the host reads from the device is zero.
static void copy_memory(void *destination, size_t size, int direction) {
  if (direction != cudaMemcpyDeviceToHost) return;
  memset(destination, 0, size);
  device_to_host_bytes += size;
}

int cudaMemcpy(void *destination, void *source, size_t size, int direction) {
  copy_memory(destination, size, direction);
  return synchronize();
}

int cudaMemcpyAsync(void *destination, void *source, size_t size, int direction, void *stream) {
  if (is_capturing(stream) && direction != cudaMemcpyDeviceToDevice) {
    if (direction != cudaMemcpyHostToDevice || get_memory_type(source) != cudaMemoryTypeHost) {
      report_illegal_call("A capture copies to the host, or from pageable memory.");
      return cudaErrorStreamCaptureUnsupported;
    }
    void *content = memcpy(malloc(size), source, size);
    host_reads[host_read_count++] = (typeof(*host_reads)){source, content, size, capture_number};
  }
  copy_memory(destination, size, direction);
  return capturing_stream && !is_capturing(stream) ? 0 : launch(stream);
}

// ---- cuBLAS

#define MULTIPLIES(name) \
  int name(void) { return launch(capturing_stream); }
MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasGemmStridedBatchedEx)
MULTIPLIES(cublasLtMatmul)
MULTIPLIES(cublasSgemmStridedBatched)
MULTIPLIES(cublasSgemm_v2)
size_t cublasLtGetVersion(void) { return 130400; }
int cublasGetMathMode(void *handle, int *mode) { return *mode = 0, 0; }
int cublasGetPointerMode_v2(void *handle, int *mode) { return *mode = 0, 0; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int requested_count, void *results, int *count) {
  memset(results, 0, 96);  // One cublasLtMatmulHeuristicResult_t.
  return *count = 1, 0;
}
