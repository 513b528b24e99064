/* Runs a program that the TVM Workbench exported with standalone=True.
 * Compile workbench.c with your own code, and link with -ldl -lm -pthread. */
#ifndef WORKBENCH_H
#define WORKBENCH_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define WB_MAX_AXES 16

typedef enum {
  WB_OK = 0,
  WB_BAD_FILE = 1,  /* a file of the export is missing or damaged */
  WB_BAD_CPU = 2,   /* the program is for another CPU, or needs an instruction that this one lacks */
  WB_BAD_INPUT = 3, /* a name, type, size or value that the program does not take */
  WB_FAILED = 4     /* memory ran out, or TVM's runtime failed */
} wb_status;

typedef struct {
  const char *name;
  const char *dtype; /* as in numpy: "float32", "int64", "bool" */
  int ndim;
  int64_t shape[WB_MAX_AXES];
  void *data; /* in row-major order. An input at a multiple of 64 bytes is not copied */
} wb_tensor;

typedef struct wb_program wb_program;

/* Opens the export in this folder. It holds native code, so open only what you trust. */
wb_status wb_open(const char *folder, wb_program **program);
void wb_close(wb_program *program);

/* Says why this thread's last call failed. */
const char *wb_error(void);

int wb_input_count(const wb_program *program);
int wb_output_count(const wb_program *program);

/* Describes an input, without data. An axis that may vary has the size -1. */
wb_tensor wb_input(const wb_program *program, int number);

/* Runs the program. The inputs go by their names, in any order; one whose name is NULL goes by its position.
 * `*outputs` is set to an array of wb_output_count() tensors, which one call of free() releases with their data.
 * Several threads may call this at once. A call that fails changes no state and no input. */
wb_status wb_run(wb_program *program, const wb_tensor *inputs, int count, wb_tensor **outputs);

/* Puts the buffers that calls update back to their values at compiling. */
void wb_reset(wb_program *program);

/* Returns the tensor with this name, or NULL. */
const wb_tensor *wb_find(const wb_tensor *tensors, int count, const char *name);
size_t wb_bytes(const wb_tensor *tensor);

#ifdef __cplusplus
}
#endif
#endif
