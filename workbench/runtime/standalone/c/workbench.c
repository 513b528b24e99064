/* Reads interface.tsv, which says what the program takes and needs, and calls it through TVM's C interface. */
#define _GNU_SOURCE
#include "workbench.h"

#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#if defined(__x86_64__)
#include <cpuid.h>
#define MACHINE "x86_64"
#elif defined(__aarch64__)
#include <sys/auxv.h>
#define MACHINE "aarch64"
#else
#define MACHINE "of another kind"
#endif

enum { FORMAT = 1, MAX_FIELDS = 6, MAX_DEPTH = 256, ALIGNMENT = 64, HUGE_PAGE = 2 << 20 };

/* Errors */

static _Thread_local char message[1024];

static wb_status fail(wb_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

const char *wb_error(void) { return message; }

#define TRY(call)                \
  do {                           \
    wb_status failure = (call);  \
    if (failure) return failure; \
  } while (0)
#define NEED(memory)                                                     \
  do {                                                                   \
    if (!(memory)) return fail(WB_FAILED, "there is not enough memory"); \
  } while (0)

/* TVM's runtime, as tvm/ffi/c_api.h and dlpack.h declare it */

enum { INT = 1, BOOL = 2, TEXT = 8, FIRST_OBJECT = 64, TENSOR = 70, HEADER_BYTES = 24 };
enum { CPU = 1, POOLED_ALLOCATOR = 2, SHARE_ALL_CORES = -3 };

typedef struct {
  int32_t kind, padding;
  union {
    int64_t number;
    const void *object;
  };
} Value;
typedef struct {
  const char *data;
  size_t size;
} Bytes;
typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} Type;
typedef struct {
  void *data;
  int32_t device, index, ndim;
  Type type;
  int64_t *shape, *strides;
  uint64_t offset;
} Tensor;
typedef struct Managed {
  Tensor tensor;
  void *owned;
  void (*deleter)(struct Managed *);
  int64_t shape[WB_MAX_AXES];
} Managed;

static struct {
  int (*global)(const Bytes *, void **);
  int (*call)(const void *, const Value *, int32_t, Value *);
  int (*from_dlpack)(Managed *, int32_t, int32_t, const void **);
  int (*release)(const void *);
  void (*take_error)(void **);
  void (*set_threads)(int);
} tvm;

static Value number(int64_t value) { return (Value){.kind = INT, .number = value}; }
static Value text(const char *value) { return (Value){.kind = TEXT, .object = value}; }
static const Tensor *tensor_of(Value value) { return (const Tensor *)((const char *)value.object + HEADER_BYTES); }

static void release(Value *value) {
  if (value->kind >= FIRST_OBJECT) tvm.release(value->object);
  *value = (Value){0};
}

static wb_status tvm_status(int failure, wb_status status) {
  if (!failure) return WB_OK;
  void *error;
  tvm.take_error(&error);
  const Bytes *cause = (const Bytes *)((char *)error + HEADER_BYTES) + 1; /* it follows the error's kind */
  fail(status, "%.*s", (int)strcspn(cause->data, "\n"), cause->data);
  tvm.release(error);
  return status;
}

static wb_status call_global(const char *name, const Value *arguments, int count, Value *result) {
  void *function = NULL;
  TRY(tvm_status(tvm.global(&(Bytes){name, strlen(name)}, &function), WB_FAILED));
  if (!function) return fail(WB_FAILED, "TVM's runtime has no function %s", name);
  wb_status status = tvm_status(tvm.call(function, arguments, count, result), WB_FAILED);
  tvm.release(function);
  return status;
}

static wb_status member(Value module, const char *name, Value *function) {
  return call_global("ffi.ModuleGetFunction", (Value[]){module, text(name), {.kind = BOOL}}, 3, function);
}

static wb_status call_member(Value module, const char *name, const Value *arguments, int count, Value *result) {
  Value function = {0};
  TRY(member(module, name, &function));
  wb_status status = tvm_status(tvm.call(function.object, arguments, count, result), WB_FAILED);
  release(&function);
  return status;
}

/* Tensors */

static const struct {
  const char *name;
  Type type;
} TYPES[] = {{"int8", {0, 8, 1}},     {"int16", {0, 16, 1}},   {"int32", {0, 32, 1}},   {"int64", {0, 64, 1}},
             {"uint8", {1, 8, 1}},    {"uint16", {1, 16, 1}},  {"uint32", {1, 32, 1}},  {"uint64", {1, 64, 1}},
             {"float16", {2, 16, 1}}, {"float32", {2, 32, 1}}, {"float64", {2, 64, 1}}, {"bfloat16", {4, 16, 1}},
             {"bool", {6, 8, 1}},     {"unknown", {0, 0, 0}}};

static Type type_named(const char *name) {
  int at = 0;
  while (TYPES[at].type.bits && strcmp(TYPES[at].name, name)) at++;
  return TYPES[at].type;
}

static wb_tensor described(const Tensor *tensor) {
  int at = 0;
  while (TYPES[at].type.bits && memcmp(&TYPES[at].type, &tensor->type, sizeof(Type))) at++;
  wb_tensor result = {.dtype = TYPES[at].name, .ndim = tensor->ndim, .data = (char *)tensor->data + tensor->offset};
  for (int axis = 0; axis < tensor->ndim && axis < WB_MAX_AXES; axis++) result.shape[axis] = tensor->shape[axis];
  return result;
}

size_t wb_bytes(const wb_tensor *tensor) {
  size_t bytes = type_named(tensor->dtype).bits / 8;
  for (int axis = 0; axis < tensor->ndim; axis++) bytes *= tensor->shape[axis];
  return bytes;
}

const wb_tensor *wb_find(const wb_tensor *tensors, int count, const char *name) {
  for (int at = 0; at < count; at++)
    if (tensors[at].name && !strcmp(tensors[at].name, name)) return &tensors[at];
  return NULL;
}

/* Huge pages save TLB misses. */
static void *aligned(size_t bytes) {
  void *memory;
  if (posix_memalign(&memory, bytes > HUGE_PAGE ? HUGE_PAGE : ALIGNMENT, bytes + ALIGNMENT)) return NULL;
  if (bytes > HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

static void delete_managed(Managed *managed) {
  free(managed->owned);
  free(managed);
}

static wb_status wrap(const wb_tensor *given, int must_copy, Value *value) {
  Managed *managed = calloc(1, sizeof *managed);
  NEED(managed);
  void *data = given->data;
  if (must_copy || !data || (uintptr_t)data % ALIGNMENT) {
    if (!(data = managed->owned = aligned(wb_bytes(given)))) free(managed);
    NEED(data);
    if (given->data) memcpy(data, given->data, wb_bytes(given));
  }
  memcpy(managed->shape, given->shape, sizeof managed->shape);
  managed->tensor = (Tensor){data, CPU, 0, given->ndim, type_named(given->dtype), managed->shape, NULL, 0};
  managed->deleter = delete_managed;
  TRY(tvm_status(tvm.from_dlpack(managed, 0, 0, &value->object), WB_FAILED));
  value->kind = TENSOR;
  return WB_OK;
}

static int64_t whole_number(const wb_tensor *tensor, size_t at) {
  Type type = type_named(tensor->dtype);
  uint64_t bits = 0;
  memcpy(&bits, (char *)tensor->data + at * type.bits / 8, type.bits / 8);
  return type.code ? (int64_t)bits : (int64_t)(bits << (64 - type.bits)) >> (64 - type.bits);
}

/* The program */

typedef struct {
  char *kind, *field[MAX_FIELDS];
} Line;
typedef struct Machine {
  Value vm, main;
  struct Machine *next;
} Machine;

struct wb_program {
  char *table; /* the text that `lines` point into */
  Line *lines;
  int line_count, threads, input_count, output_count, weight_count, state_count, watched_count, writes;
  wb_tensor *inputs;
  void *block;
  Value library, *weights, *state;
  Machine *idle; /* a VM serves one call at a time */
  pthread_mutex_t lock;
};

#define EACH(line, program, name)                                                              \
  for (const Line *line = program->lines; line < program->lines + program->line_count; line++) \
    if (!strcmp(line->kind, name))

int wb_input_count(const wb_program *program) { return program->input_count; }
int wb_output_count(const wb_program *program) { return program->output_count; }

wb_tensor wb_input(const wb_program *program, int number) {
  return number >= 0 && number < program->input_count ? program->inputs[number] : (wb_tensor){0};
}

static const char *path_in(const char *folder, const char *name) {
  static _Thread_local char path[8192];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  return path;
}

static uint32_t crc32(const unsigned char *data, size_t size) {
  uint32_t table[256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320 : 0);
  }
  while (size--) crc = crc >> 8 ^ table[(crc ^ *data++) & 255];
  return ~crc;
}

static wb_status read_file(const char *path, void **content, size_t *size) {
  FILE *file = fopen(path, "rb");
  if (!file) return fail(WB_BAD_FILE, "%s is missing or cannot be read", path);
  *size = fseek(file, 0, SEEK_END) ? 0 : ftell(file);
  rewind(file);
  int is_read = (*content = aligned(*size)) && fread(*content, 1, *size, file) == *size;
  fclose(file);
  NEED(*content);
  ((char *)*content)[*size] = 0;
  return is_read ? WB_OK : fail(WB_BAD_FILE, "%s cannot be read", path);
}

/* The first line has the format and the checksum of the others. */
static wb_status read_table(wb_program *program, const char *folder) {
  size_t size;
  TRY(read_file(path_in(folder, "interface.tsv"), (void **)&program->table, &size));
  unsigned format = 0, checksum = 0;
  char *rest = program->table, *first = strsep(&rest, "\n");
  if (sscanf(first, "workbench %u %u", &format, &checksum) == 2 && format != FORMAT)
    return fail(WB_BAD_FILE, "%s has format %u; compile the workbench.c that came with it", folder, format);
  if (!rest || crc32((unsigned char *)rest, strlen(rest)) != checksum)
    return fail(WB_BAD_FILE, "interface.tsv is damaged: it is not as it was written");
  size_t count = 1;
  for (const char *at = rest; *at; at++) count += *at == '\n';
  NEED(program->lines = calloc(count, sizeof(Line)));
  NEED(program->inputs = calloc(count, sizeof(wb_tensor)));
  NEED(program->weights = calloc(count, sizeof(Value)));
  NEED(program->state = calloc(count, sizeof(Value)));
  for (char *row; (row = strsep(&rest, "\n"));) {
    Line *line = &program->lines[program->line_count++];
    line->kind = strsep(&row, "\t");
    for (int at = 0; at < MAX_FIELDS; at++) line->field[at] = strsep(&row, "\t");
  }
  EACH (line, program, "threads") program->threads = atoi(line->field[0]);
  EACH (line, program, "state") program->state_count++;
  EACH (line, program, "output") program->output_count++;
  EACH (line, program, "watched") program->watched_count++, program->writes |= !line->field[1];
  EACH (line, program, "input") {
    wb_tensor *input = &program->inputs[program->input_count++];
    *input = (wb_tensor){.name = line->field[0], .dtype = line->field[1]};
    for (char *sizes = line->field[2]; *sizes;) input->shape[input->ndim++] = strtoll(sizes, &sizes, 10);
  }
  return WB_OK;
}

/* The fields are a name, then a word and a bit in what the CPU says of itself, and on x86 the registers it needs. */
static int cpu_has(char *const *field) {
  unsigned long word = strtoul(field[1], NULL, 10), bit = strtoul(field[2], NULL, 10);
#if defined(__x86_64__)
  unsigned registers[4], saved, high, needed = strtoul(field[3], NULL, 10);
  __cpuid(1, registers[0], registers[1], registers[2], registers[3]);
  if (!(registers[2] & bit_OSXSAVE)) return 0;
  __asm__("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  if (!__get_cpuid_count(word / 100, word / 10 % 10, registers, registers + 1, registers + 2, registers + 3)) return 0;
  return registers[word % 10] >> bit & 1 && (saved & needed) == needed;
#elif defined(__aarch64__)
  return getauxval(word == 1 ? AT_HWCAP : AT_HWCAP2) >> bit & 1;
#else
  return word + bit == 0;
#endif
}

static wb_status require_cpu(const wb_program *program) {
  EACH (line, program, "machine")
    if (strcmp(line->field[0], MACHINE))
      return fail(WB_BAD_CPU, "the program is for %s, and this CPU is %s", line->field[0], MACHINE);
  EACH (line, program, "needs")
    if (!cpu_has(line->field))
      return fail(WB_BAD_CPU, "the program needs %s, which this CPU lacks; compile it for this CPU", line->field[0]);
  return WB_OK;
}

/* A damaged library would kill the process. */
static wb_status read_files(wb_program *program, const char *folder) {
  EACH (line, program, "file") {
    void *content = NULL;
    size_t size = 0;
    wb_status status = read_file(path_in(folder, line->field[0]), &content, &size);
    if (!status && crc32(content, size) != strtoul(line->field[1], NULL, 10))
      status = fail(WB_BAD_FILE, "%s is damaged: it is not as it was written", line->field[0]);
    if (strcmp(line->field[0], "weights.bin"))
      free(content);
    else
      program->block = content;
    TRY(status);
  }
  return WB_OK;
}

/* A process can hold only one runtime, and may have it already. */
static void *open_library(const char *folder, const char *name) {
  void *library = dlopen(strrchr(name, '/') + 1, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
  return library ? library : dlopen(path_in(folder, name), RTLD_NOW | RTLD_GLOBAL);
}

static wb_status load_runtime(const char *folder) {
  if (tvm.set_threads) return WB_OK;
  setenv("TVM_BIND_THREADS", "0", 0); /* TVM would pin threads outside the process's CPU mask */
  void *ffi = open_library(folder, "runtime/libtvm_ffi.so");
  void *runtime = ffi ? open_library(folder, "runtime/libtvm_runtime.so") : NULL;
  if (!runtime) return fail(WB_BAD_FILE, "%s", dlerror());
  *(void **)&tvm.global = dlsym(ffi, "TVMFFIFunctionGetGlobal");
  *(void **)&tvm.call = dlsym(ffi, "TVMFFIFunctionCall");
  *(void **)&tvm.from_dlpack = dlsym(ffi, "TVMFFITensorFromDLPack");
  *(void **)&tvm.release = dlsym(ffi, "TVMFFIObjectDecRef");
  *(void **)&tvm.take_error = dlsym(ffi, "TVMFFIErrorMoveFromRaised");
  *(void **)&tvm.set_threads = dlsym(runtime, "_ZN3tvm7runtime9threading17SetMaxConcurrencyEi");
  return tvm.set_threads ? WB_OK : fail(WB_BAD_FILE, "%s", dlerror());
}

static wb_status open_program(wb_program *program, const char *folder) {
  static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
  TRY(read_table(program, folder));
  TRY(require_cpu(program));
  TRY(read_files(program, folder));
  pthread_mutex_lock(&loading);
  wb_status status = load_runtime(folder);
  pthread_mutex_unlock(&loading);
  TRY(status);
  EACH (line, program, "file") /* a program that sorts has one more library */
    if (strstr(line->field[0], "_extra.so") && !open_library(folder, line->field[0]))
      return fail(WB_BAD_FILE, "%s", dlerror());
  EACH (line, program, "library")
    TRY(call_global("ffi.ModuleLoadFromFile", (Value[]){text(path_in(folder, line->field[0]))}, 1, &program->library));
  EACH (line, program, "weight") {
    wb_tensor weight = {
        NULL, line->field[2], 1, {atoll(line->field[1])}, (char *)program->block + atoll(line->field[0])};
    TRY(wrap(&weight, 0, &program->weights[program->weight_count++]));
  }
  return WB_OK;
}

wb_status wb_open(const char *folder, wb_program **program) {
  NEED(*program = calloc(1, sizeof **program));
  pthread_mutex_init(&(*program)->lock, NULL);
  wb_status status = open_program(*program, folder);
  if (status) {
    wb_close(*program);
    *program = NULL;
  }
  return status;
}

void wb_reset(wb_program *program) {
  pthread_mutex_lock(&program->lock);
  for (int at = 0; at < program->state_count; at++) release(&program->state[at]);
  pthread_mutex_unlock(&program->lock);
}

static void delete_machine(Machine *machine) {
  release(&machine->main);
  release(&machine->vm);
  free(machine);
}

void wb_close(wb_program *program) {
  if (!program) return;
  wb_reset(program);
  for (Machine *machine; (machine = program->idle); delete_machine(machine)) program->idle = machine->next;
  for (int at = 0; at < program->weight_count; at++) release(&program->weights[at]);
  release(&program->library);
  pthread_mutex_destroy(&program->lock);
  void *blocks[] = {program->table, program->lines, program->inputs, program->weights,
                    program->state, program->block, program};
  for (size_t at = 0; at < sizeof blocks / sizeof *blocks; at++) free(blocks[at]);
}

/* A call's inputs */

/* A formula of the inputs' sizes is in postfix form: whole numbers, `@` for a size, and operators of one letter. */
static int holds(char *formula, const wb_tensor *inputs) {
  double stack[MAX_DEPTH], *top = stack;
  for (char *at = formula; *at; at += *at == ' ') {
    if (*at >= '0' && *at <= '9') {
      *top++ = strtoull(at, &at, 10);
      continue;
    }
    char sign = *at++;
    double b = *--top, a = strchr("f!", sign) ? 0 : *--top;
    switch (sign) {
      case '@':
        *top = inputs[(int)a].shape[(int)b];
        break;
      case 'f':
        *top = floor(b);
        break;
      case '!':
        *top = !b;
        break;
      case '+':
        *top = a + b;
        break;
      case '-':
        *top = a - b;
        break;
      case '*':
        *top = a * b;
        break;
      case '/':
        *top = a / b;
        break;
      case '^':
        *top = pow(a, b);
        break;
      case '<':
        *top = a < b;
        break;
      case '=':
        *top = a == b;
        break;
      case 'm':
        *top = fmin(a, b);
        break;
      default:
        *top = fmax(a, b);
    }
    top++;
  }
  return stack[0] != 0 && !isnan(stack[0]);
}

static wb_status refuse_names(const wb_program *program, const char *fault, const char *name) {
  size_t used = snprintf(message, sizeof message, "the input '%s' %s; the program's inputs are", name, fault);
  for (int at = 0; at < program->input_count && used < sizeof message; at++)
    used += snprintf(message + used, sizeof message - used, "%s %s", at ? "," : "", program->inputs[at].name);
  return WB_BAD_INPUT;
}

static wb_status put_in_order(const wb_program *program, const wb_tensor *given, int count, wb_tensor *inputs) {
  for (int at = 0; at < count; at++) {
    const char *name = given[at].name ? given[at].name : at < program->input_count ? program->inputs[at].name : "";
    const wb_tensor *wanted = wb_find(program->inputs, program->input_count, name);
    if (!wanted) return refuse_names(program, *name ? "is unknown" : "is one too many", name);
    wb_tensor *input = &inputs[wanted - program->inputs];
    if (input->name) return refuse_names(program, "is given twice", name);
    *input = given[at];
    input->name = wanted->name;
  }
  return WB_OK;
}

static wb_status check_inputs(const wb_program *program, const wb_tensor *inputs) {
  for (int at = 0; at < program->input_count; at++) {
    const wb_tensor *input = &inputs[at], *wanted = &program->inputs[at];
    if (!input->name) return refuse_names(program, "is missing", wanted->name);
    if (!input->dtype || strcmp(input->dtype, wanted->dtype) || input->ndim != wanted->ndim)
      return fail(WB_BAD_INPUT, "the input '%s' must be %s with %d axes, got %s with %d", wanted->name, wanted->dtype,
                  wanted->ndim, input->dtype ? input->dtype : "no type", input->ndim);
    for (int axis = 0; axis < wanted->ndim; axis++) {
      long long size = input->shape[axis], due = wanted->shape[axis];
      if (size < 0) return fail(WB_BAD_INPUT, "axis %d of '%s' needs a size, got %lld", axis, wanted->name, size);
      if (due >= 0 && size != due)
        return fail(WB_BAD_INPUT, "axis %d of '%s' must be %lld, got %lld", axis, wanted->name, due, size);
    }
    if (!input->data && wb_bytes(input)) return fail(WB_BAD_INPUT, "the input '%s' has no data", wanted->name);
  }
  EACH (line, program, "require")
    if (!holds(line->field[0], inputs)) return fail(WB_BAD_INPUT, "%s", line->field[1]);
  EACH (line, program, "fixed") {
    const unsigned char *bytes = inputs[atoi(line->field[0])].data;
    for (char *values = line->field[1]; *values;)
      if (*bytes++ != strtol(values, &values, 10)) return fail(WB_BAD_INPUT, "%s", line->field[2]);
  }
  return WB_OK;
}

/* A call's results: the outputs, then the watched tensors, and then the state */

static wb_status add_results(Value value, Value *results, int *count, int most) {
  if (value.kind == TENSOR) {
    if (*count == most || tensor_of(value)->ndim > WB_MAX_AXES)
      return release(&value), fail(WB_FAILED, "a result is unlike those exported");
    results[(*count)++] = value;
    return WB_OK;
  }
  Value size = {0};
  wb_status status = call_global("ffi.ArraySize", &value, 1, &size);
  for (int at = 0; at < size.number && !status; at++) {
    Value item = {0};
    status = call_global("ffi.ArrayGetItem", (Value[]){value, number(at)}, 2, &item);
    if (!status) status = add_results(item, results, count, most);
  }
  release(&value);
  return status;
}

static wb_status check_watched(const wb_program *program, const Value *watched) {
  EACH (line, program, "watched") {
    wb_tensor values = described(tensor_of(*watched++));
    if (!line->field[1]) continue; /* the new value of an input */
    int64_t low = atoll(line->field[0]), high = atoll(line->field[1]);
    for (size_t at = 0, count = wb_bytes(&values) * 8 / type_named(values.dtype).bits; at < count; at++)
      if (whole_number(&values, at) < low || whole_number(&values, at) >= high)
        return fail(WB_BAD_INPUT, "%s", line->field[2]);
  }
  return WB_OK;
}

/* For a state that a kernel updates in place, the result is a journal: each row has the number of a row that was
 * written, and then the bits that were there before. */
static int is_journal(Value result) { return tensor_of(result)->ndim == 2; }

static void undo(Value state, Value result) {
  wb_tensor buffer = described(tensor_of(state)), journal = described(tensor_of(result));
  size_t bytes = type_named(buffer.dtype).bits / 8, width = journal.shape[1] - 1;
  for (size_t row = journal.shape[0]; row--;) /* backwards, since a row may have been written twice */
    for (size_t at = 0, first = row * (width + 1); at < width; at++) {
      int64_t bits = whole_number(&journal, first + 1 + at);
      memcpy((char *)buffer.data + (whole_number(&journal, first) * width + at) * bytes, &bits, bytes);
    }
}

static size_t rounded_up(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static wb_status copy_outputs(const wb_program *program, const Value *results, wb_tensor **outputs) {
  size_t start = rounded_up(program->output_count * sizeof(wb_tensor)), total = start;
  for (int at = 0; at < program->output_count; at++) {
    wb_tensor result = described(tensor_of(results[at]));
    total += rounded_up(wb_bytes(&result));
  }
  NEED(*outputs = aligned(total));
  wb_tensor *output = *outputs;
  EACH (line, program, "output") {
    *output = described(tensor_of(*results++));
    output->name = line->field[0];
    output->data = memcpy((char *)*outputs + start, output->data, wb_bytes(output));
    start += rounded_up(wb_bytes(output++));
  }
  return WB_OK;
}

static wb_status finish(wb_program *program, const wb_tensor *inputs, Value *results, wb_tensor **outputs) {
  Value *watched = results + program->output_count, *after = watched + program->watched_count;
  wb_status status = check_watched(program, watched);
  if (!status) status = copy_outputs(program, results, outputs);
  for (int at = 0; at < program->state_count; at++) {
    if (status && is_journal(after[at])) undo(program->state[at], after[at]);
    if (!status && !is_journal(after[at])) {
      Value old = program->state[at];
      program->state[at] = after[at];
      after[at] = old;
    }
  }
  TRY(status);
  EACH (line, program, "watched") {
    wb_tensor value = described(tensor_of(*watched++));
    if (!line->field[1]) memmove(inputs[atoi(line->field[0])].data, value.data, wb_bytes(&value));
  }
  return WB_OK;
}

/* Running */

/* TVM makes a pool for each thread that calls it, as large as that thread's first program asks for. */
static wb_status use_threads(int threads) {
  static _Thread_local int current;
  Value ignored = {0};
  if (threads == current) return WB_OK;
  tvm.set_threads(threads);
  if (threads > 1) {
    TRY(call_global("runtime.NumThreads", NULL, 0, &ignored));
    TRY(call_global("runtime.config_threadpool", (Value[]){number(SHARE_ALL_CORES), number(threads)}, 2, &(Value){0}));
    tvm.set_threads(threads);
  }
  current = threads;
  return WB_OK;
}

static wb_status start_machine(const wb_program *program, Machine *machine) {
  TRY(call_member(program->library, "vm_load_executable", NULL, 0, &machine->vm));
  TRY(call_member(machine->vm, "vm_initialization", (Value[]){number(CPU), number(0), number(POOLED_ALLOCATOR)}, 3,
                  &(Value){0}));
  return member(machine->vm, "main", &machine->main);
}

/* `values` has room for the arguments, and then for the results. */
static wb_status execute(wb_program *program, Machine *machine, const wb_tensor *inputs, Value *values,
                         wb_tensor **outputs) {
  int count = program->input_count + program->weight_count, found = 0;
  int wanted = program->output_count + program->watched_count + program->state_count;
  TRY(use_threads(program->threads));
  if (!machine->main.kind) TRY(start_machine(program, machine));
  /* The state, or the new value of another input, could be a view of an input. */
  for (int at = 0; at < program->input_count; at++)
    TRY(wrap(&inputs[at], program->state_count || program->writes, &values[at]));
  for (int at = 0; at < program->weight_count; at++) {
    if (at < program->state_count && !program->state[at].kind) {
      wb_tensor first = described(tensor_of(program->weights[at]));
      TRY(wrap(&first, 1, &program->state[at]));
    }
    values[program->input_count + at] = at < program->state_count ? program->state[at] : program->weights[at];
  }
  Value result = {0};
  TRY(tvm_status(tvm.call(machine->main.object, values, count, &result), WB_BAD_INPUT));
  TRY(add_results(result, values + count, &found, wanted));
  return found == wanted ? finish(program, inputs, values + count, outputs) : fail(WB_FAILED, "a result is missing");
}

wb_status wb_run(wb_program *program, const wb_tensor *given, int count, wb_tensor **outputs) {
  int first_result = program->input_count + program->weight_count;
  int total = first_result + program->output_count + program->watched_count + program->state_count;
  wb_tensor *inputs = calloc(program->input_count + 1, sizeof *inputs);
  Value *values = calloc(total + 1, sizeof *values);
  *outputs = NULL;

  pthread_mutex_lock(&program->lock);
  Machine *machine = program->idle ? program->idle : calloc(1, sizeof *machine);
  program->idle = machine ? machine->next : NULL;
  if (!program->state_count) pthread_mutex_unlock(&program->lock);

  wb_status status = inputs && values && machine ? WB_OK : fail(WB_FAILED, "there is not enough memory");
  if (!status) status = put_in_order(program, given, count, inputs);
  if (!status) status = check_inputs(program, inputs);
  int has_started = !status;
  if (!status) status = execute(program, machine, inputs, values, outputs);
  for (int at = 0; values && at < total; at++)
    if (at < program->input_count || at >= first_result) release(&values[at]);

  if (!program->state_count) pthread_mutex_lock(&program->lock);
  if (machine && status && has_started) {
    delete_machine(machine); /* a VM that has failed may be left in the middle of a call */
  } else if (machine) {
    machine->next = program->idle;
    program->idle = machine;
  }
  pthread_mutex_unlock(&program->lock);
  free(inputs);
  free(values);
  return status;
}
