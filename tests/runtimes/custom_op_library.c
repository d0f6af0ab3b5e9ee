/* An ONNX Runtime library with the operator acme.Triple, y = FACTOR * x, for float tensors.
 * The wheel has no C header, so this calls version 1 of OrtApi by the indices of its functions, which never change. */
#include <stddef.h>
#include <stdint.h>

enum {
  CREATE_DOMAIN = 26, DOMAIN_ADD = 27, ADD_DOMAIN = 28, GET_DATA = 51, GET_RANK = 61, GET_DIMS = 62,
  GET_ELEMENT_COUNT = 64, GET_TYPE_AND_SHAPE = 65, GET_INPUT = 90, GET_OUTPUT = 91, RELEASE_TYPE_AND_SHAPE = 99
};
static void **api;
#define CALL(index, types, ...) ((void *(*)types)api[index])(__VA_ARGS__)

static void compute(void *kernel, void *context) {
  void *input, *output, *info;
  size_t rank, element_count;
  int64_t dims[8];
  float *x, *y;
  CALL(GET_INPUT, (void *, size_t, void *), context, 0, &input);
  CALL(GET_TYPE_AND_SHAPE, (void *, void *), input, &info);
  CALL(GET_RANK, (void *, void *), info, &rank);
  CALL(GET_DIMS, (void *, void *, size_t), info, dims, rank);
  CALL(GET_ELEMENT_COUNT, (void *, void *), info, &element_count);
  CALL(RELEASE_TYPE_AND_SHAPE, (void *), info);
  CALL(GET_OUTPUT, (void *, size_t, void *, size_t, void *), context, 0, dims, rank, &output);
  CALL(GET_DATA, (void *, void *), input, &x);
  CALL(GET_DATA, (void *, void *), output, &y);
  for (size_t index = 0; index < element_count; index++) y[index] = FACTOR * x[index];
}

static void *create_kernel(void *op, void *api, void *info) { return op; }
static void destroy_kernel(void *kernel) {}
static const char *get_name(void *op) { return "Triple"; }
static const char *get_provider(void *op) { return NULL; }
static int get_type(void *op, size_t index) { return 1; }
static int is_optional(void *op, size_t index) { return 0; }
static size_t get_count(void *op) { return 1; }

static struct {
  uint32_t version;
  void *functions[32];
} op = {8, {create_kernel, get_name, get_provider, get_type, get_count, get_type, get_count, compute, destroy_kernel,
            is_optional, is_optional}};

void *RegisterCustomOps(void *options, void **(*const *get_api)(uint32_t)) {
  void *domain;
  api = (*get_api)(1);
  CALL(CREATE_DOMAIN, (const char *, void *), "acme", &domain);
  CALL(DOMAIN_ADD, (void *, void *), domain, &op);
  return CALL(ADD_DOMAIN, (void *, void *), options, domain);
}
