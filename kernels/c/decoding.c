// Attention for one new token a row. GROUP query heads share a key head, of WIDTH, and a value head, of VALUE_WIDTH.

#include <string.h>

#include "scalar.h"

enum { BLOCK = 64 };  // keys

struct Attention {
  const scalar *query, *key, *value;  // [rows, heads, width]
  int64_t query_stride, key_stride, value_stride;  // of a row
  const scalar *prompt_keys, *prompt_values;  // [prompts, key heads, longest, width], padded on the left
  scalar *own_keys, *own_values;  // [rows, key heads, capacity, width]
  const int64_t *prompt, *prompt_length, *written;  // [rows]
  const float *sinks;  // [heads], or null
  scalar *result;
  int64_t rows, key_heads, longest, capacity, window;
  double scale, cap;  // a cap of 0 is none
};

// An online softmax for each query: the largest score so far, the sum of the weights, and the weighted values.
struct Softmax {
  float query[GROUP][WIDTH], mixed[GROUP][VALUE_WIDTH], peak[GROUP], mass[GROUP];
};

static void add_keys(struct Softmax *restrict s, const scalar *keys, const scalar *values, int64_t count, float cap) {
  for (; count > 0; count -= BLOCK, keys += BLOCK * WIDTH, values += BLOCK * VALUE_WIDTH) {
    int size = least(count, BLOCK);
    float scores[GROUP][BLOCK] = {0}, mixed[GROUP][VALUE_WIDTH];
    for (int64_t k = 0; k < size; k++)
      for (int head = 0; head < GROUP; head++) {
        float score = 0;
        for (int i = 0; i < WIDTH; i++) score += s->query[head][i] * load(keys[k * WIDTH + i]);
        scores[head][k] = score;
      }
    for (int head = 0; head < GROUP; head++) {
      float *own = scores[head], mass = 0;
      for (int k = 0; cap && k < BLOCK; k++) own[k] = soft_cap(own[k], cap);
      for (int k = 0; k < BLOCK; k++) own[k] = k < size ? own[k] : -INFINITY;
      int32_t highest = rank_of(s->peak[head]);
      for (int k = 0; k < BLOCK; k++) highest = higher(highest, own[k]);
      float peak = of_rank(highest), decay = vector_exp(s->peak[head] - peak);
      for (int k = 0; k < BLOCK; k++) mass += own[k] = vector_exp(own[k] - peak);
      for (int i = 0; i < VALUE_WIDTH; i++) mixed[head][i] = s->mixed[head][i] * decay;
      s->peak[head] = peak, s->mass[head] = s->mass[head] * decay + mass;
    }
    for (int64_t k = 0; k < size; k++)
      for (int head = 0; head < GROUP; head++)
        for (int i = 0; i < VALUE_WIDTH; i++) mixed[head][i] += scores[head][k] * load(values[k * VALUE_WIDTH + i]);
    memcpy(s->mixed, mixed, sizeof mixed);
  }
}

// A task is one key head of one row. Neighbouring tasks have the same head, and so mostly read the same prompt's keys.
void append_and_attend(int64_t begin, int64_t end, const struct Attention *a) {
  for (int64_t task = begin; task < end; task++) {
    int64_t key_head = task / a->rows, row = task % a->rows, own = row * a->key_heads + key_head;
    int64_t newest = own * a->capacity + a->written[row];
    memcpy(a->own_keys + newest * WIDTH, a->key + row * a->key_stride + key_head * WIDTH, sizeof(scalar[WIDTH]));
    memcpy(a->own_values + newest * VALUE_WIDTH, a->value + row * a->value_stride + key_head * VALUE_WIDTH,
           sizeof(scalar[VALUE_WIDTH]));

    struct Softmax s = {0};
    const scalar *query = a->query + row * a->query_stride + key_head * GROUP * WIDTH;
    for (int head = 0; head < GROUP; head++) {
      for (int i = 0; i < WIDTH; i++) s.query[head][i] = load(query[head * WIDTH + i]) * (float)a->scale;
      s.peak[head] = a->sinks ? a->sinks[key_head * GROUP + head] : -INFINITY;
      s.mass[head] = a->sinks ? 1 : 0;
    }
    int64_t of_own = least(a->written[row] + 1, a->window), own_start = newest + 1 - of_own;
    int64_t of_prompt = least(a->prompt_length[row], a->window - of_own);
    int64_t start = (a->prompt[row] * a->key_heads + key_head + 1) * a->longest - of_prompt;
    add_keys(&s, a->prompt_keys + start * WIDTH, a->prompt_values + start * VALUE_WIDTH, of_prompt, a->cap);
    add_keys(&s, a->own_keys + own_start * WIDTH, a->own_values + own_start * VALUE_WIDTH, of_own, a->cap);
    for (int head = 0; head < GROUP; head++)
      for (int i = 0; i < VALUE_WIDTH; i++)
        a->result[(own * GROUP + head) * VALUE_WIDTH + i] = store(s.mixed[head][i] / s.mass[head]);
  }
}
