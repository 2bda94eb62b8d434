// RMSNorm, SwiGLU and RoPE, forward and backward, each in one pass over memory.

#include "scalar.h"

// The norm's tensors are float in any precision. A task is a row.
struct Norm {
  const float *states, *weight;
  float *result;
  int64_t width;
  double epsilon;
};

static float inverse_rms(const float *states, int64_t width, float epsilon) {
  float squares = 0;
  for (int64_t i = 0; i < width; i++) squares += states[i] * states[i];
  return 1 / sqrtf(squares / width + epsilon);
}

void rms_norm(int64_t begin, int64_t end, const struct Norm *a) {
  for (int64_t row = begin, width = a->width; row < end; row++) {
    const float *states = a->states + row * width, inverse = inverse_rms(states, width, a->epsilon);
    for (int64_t i = 0; i < width; i++) a->result[row * width + i] = states[i] * inverse * a->weight[i];
  }
}

// A task is a block of rows, with a row of its own in `weight_grads`, so the sum doesn't depend on the threads.
struct NormBackward {
  const float *states, *weight, *gradient;
  float *states_grad, *weight_grads;
  int64_t rows, block, width;
  double epsilon;
};

void rms_norm_backward(int64_t begin, int64_t end, const struct NormBackward *a) {
  for (int64_t row = begin * a->block, width = a->width; row < end * a->block && row < a->rows; row++) {
    const float *states = a->states + row * width, inverse = inverse_rms(states, width, a->epsilon);
    const float *gradient = a->gradient + row * width;
    float *restrict states_grad = a->states_grad + row * width, along = 0;
    float *restrict weight_grad = a->weight_grads + row / a->block * width;
    for (int64_t i = 0; i < width; i++) along += gradient[i] * a->weight[i] * states[i];
    along = along * inverse / width;
    for (int64_t i = 0; i < width; i++) {
      float normed = states[i] * inverse;
      states_grad[i] = (gradient[i] * a->weight[i] - normed * along) * inverse;
      weight_grad[i] += gradient[i] * normed;
    }
  }
}

// A task is a row. `gate` and `up` may be columns of one wider product, whose rows are `stride` apart.
struct SwiGLU {
  const scalar *gate, *up;
  scalar *result;
  int64_t width, gate_stride, up_stride;
};

void swiglu(int64_t begin, int64_t end, const struct SwiGLU *a) {
  for (int64_t row = begin, width = a->width; row < end; row++)
    for (int64_t i = 0; i < width; i++) {
      float gate = load(a->gate[row * a->gate_stride + i]), up = load(a->up[row * a->up_stride + i]);
      a->result[row * width + i] = store(gate * up / (1 + vector_exp(-gate)));
    }
}

// A task is an element.
struct SwiGLUBackward {
  const scalar *gate, *up, *gradient;
  scalar *gate_grad, *up_grad;
};

void swiglu_backward(int64_t begin, int64_t end, const struct SwiGLUBackward *a) {
  scalar *restrict gate_grad = a->gate_grad, *restrict up_grad = a->up_grad;
  for (int64_t i = begin; i < end; i++) {
    float gate = load(a->gate[i]), sigmoid = 1 / (1 + vector_exp(-gate)), scaled = load(a->gradient[i]) * sigmoid;
    gate_grad[i] = store(scaled * load(a->up[i]) * (1 + gate * (1 - sigmoid)));
    up_grad[i] = store(scaled * gate);
  }
}

// A task is a token. The first 2 * `half` numbers of each head are rotated, and the backward pass is the transpose.
struct Rotary {
  const scalar *states;
  const float *cos, *sin;  // [tokens, 2 * half]
  scalar *result;  // [tokens, heads, width]
  int64_t heads, width, half, head_stride, token_stride, is_transposed;
};

void rotary(int64_t begin, int64_t end, const struct Rotary *a) {
  int64_t half = a->half;
  float sign = a->is_transposed ? -1 : 1;
  for (int64_t token = begin; token < end; token++) {
    const float *cos = a->cos + token * 2 * half, *sin = a->sin + token * 2 * half;
    const float *first_sin = a->is_transposed ? sin + half : sin, *second_sin = a->is_transposed ? sin : sin + half;
    for (int64_t head = 0; head < a->heads; head++) {
      const scalar *states = a->states + token * a->token_stride + head * a->head_stride;
      scalar *restrict result = a->result + (token * a->heads + head) * a->width;
      for (int64_t i = 0; i < half; i++) {
        float first = load(states[i]), second = load(states[half + i]);
        result[i] = store(first * cos[i] - sign * second * first_sin[i]);
        result[half + i] = store(second * cos[half + i] + sign * first * second_sin[i]);
      }
      for (int64_t i = 2 * half; i < a->width; i++) result[i] = states[i];
    }
  }
}
