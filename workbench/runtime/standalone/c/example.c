/* Runs the program in this folder, and writes its outputs as output0.npy, output1.npy and so on.
 *
 *   ./example [-n CALLS] [INPUT.npy ...]
 *
 * Without files it takes the program's own example. With -n it also prints the median time of that many calls. */
#define _GNU_SOURCE
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "workbench.h"

static void require(int condition, const char *subject, const char *fault) {
  if (condition) return;
  fprintf(stderr, "example: %s %s\n", subject, fault);
  exit(WB_BAD_FILE);
}

static void check(wb_status status) {
  if (status == WB_OK) return;
  fprintf(stderr, "example: %s\n", wb_error());
  exit(status);
}

/* numpy's code for a type, such as "f4". */
static void type_code(const char *dtype, char code[16]) {
  snprintf(code, 16, "%c%d", dtype[0], (int)wb_bytes(&(wb_tensor){.dtype = dtype}));
}

static void read_npy(const char *path, wb_tensor *tensor) {
  unsigned char start[10];
  char header[1 << 16] = "", code[16];
  FILE *file = fopen(path, "rb");
  require(file && fread(start, 10, 1, file) && !memcmp(start, "\x93NUMPY\1", 7), path, "is missing or no .npy file");
  char *sizes = fread(header, start[8] | start[9] << 8, 1, file) ? strchr(header, '(') : NULL;
  type_code(tensor->dtype, code);
  require(sizes && strstr(header, code) && !strchr(header, '>'), path, "has another type than its input");
  require(!strstr(header, "True"), path, "is not in row-major order");
  for (tensor->ndim = 0; *(sizes += strspn(sizes, "(, ")) != ')'; tensor->ndim++) {
    require(tensor->ndim < WB_MAX_AXES, path, "has too many axes");
    tensor->shape[tensor->ndim] = strtoll(sizes, &sizes, 10);
  }
  size_t bytes = wb_bytes(tensor);
  require(!posix_memalign(&tensor->data, 64, bytes + 1), path, "does not fit in memory");
  require(fread(tensor->data, 1, bytes, file) == bytes, path, "is cut short");
  fclose(file);
}

static void write_npy(const char *path, const wb_tensor *tensor) {
  char header[503], code[16], shape[400] = "";
  for (int axis = 0; axis < tensor->ndim; axis++) sprintf(strchr(shape, 0), "%lld,", (long long)tensor->shape[axis]);
  type_code(tensor->dtype, code);
  snprintf(header, sizeof header, "{'descr': '<%s', 'fortran_order': False, 'shape': (%s)}", code, shape);
  FILE *file = fopen(path, "wb");
  require(file != NULL, path, "cannot be written");
  fprintf(file, "\x93NUMPY%c%c%c%c%-501s\n", 1, 0, 502 % 256, 502 / 256, header);
  require(fwrite(tensor->data, 1, wb_bytes(tensor), file) == wb_bytes(tensor) && !fclose(file), path,
          "cannot be written");
  printf("%s: %s (%s) in %s\n", tensor->name, tensor->dtype, shape, path);
}

static double milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static int ascending(const void *a, const void *b) {
  return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void print_time(wb_program *program, const wb_tensor *inputs, int count, int calls) {
  double *times = calloc(calls, sizeof *times);
  require(times != NULL, "-n", "is too large");
  for (int call = 0; call < calls; call++) {
    wb_tensor *outputs;
    double start = milliseconds();
    check(wb_run(program, inputs, count, &outputs));
    free(outputs);
    times[call] = milliseconds() - start;
  }
  qsort(times, calls, sizeof *times, ascending);
  printf("median: %.4f ms\n", times[calls / 2]);
  free(times);
}

int main(int argc, char **argv) {
  int calls = 0;
  for (int option; (option = getopt(argc, argv, "n:")) != -1; calls = atoi(optarg))
    require(option == 'n', "usage:", "example [-n CALLS] [INPUT.npy ...]");
  char path[8192], *folder = dirname(argv[0]);
  wb_program *program;
  check(wb_open(folder, &program));

  int count = wb_input_count(program);
  require(argc == optind || argc - optind == count, "give", "one file for each input, or none");
  wb_tensor *inputs = calloc(count + 1, sizeof *inputs), *outputs;
  for (int at = 0; at < count; at++) {
    inputs[at] = wb_input(program, at); /* its name and type; the file gives the shape and the data */
    snprintf(path, sizeof path, "%s/inputs/input%d.npy", folder, at);
    read_npy(argc > optind ? argv[optind + at] : path, &inputs[at]);
  }

  check(wb_run(program, inputs, count, &outputs));
  for (int at = 0; at < wb_output_count(program); at++) {
    snprintf(path, sizeof path, "output%d.npy", at);
    write_npy(path, &outputs[at]);
  }
  free(outputs);
  if (calls > 0) print_time(program, inputs, count, calls);

  for (int at = 0; at < count; at++) free(inputs[at].data);
  free(inputs);
  wb_close(program);
  return 0;
}
