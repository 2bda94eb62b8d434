// Flash attention over a packed row's segments, forward and backward, which reads shared keys where they lie.
// GROUP query heads share a key head, of WIDTH, and a value head, of VALUE_WIDTH.
//
// A tile is TILE queries of one segment and one key head, each a pair of a token and a query head. Scores are held as
// [keys, queries], so that every step of the softmax works on all of a tile's queries side by side.

#include <float.h>
#include <string.h>

#include "scalar.h"

#if __AVX512F__
enum { LANES = 16, VECTORS = 4 };
#elif __AVX__
enum { LANES = 8, VECTORS = 2 };
#else
enum { LANES = 4, VECTORS = 4 };
#endif
enum { ROWS = 4, COLUMNS = LANES * VECTORS, TILE = 64, BLOCK = 64 };  // a block is of keys
enum { DEPTH = (WIDTH + COLUMNS - 1) / COLUMNS * COLUMNS, VALUE_DEPTH = (VALUE_WIDTH + COLUMNS - 1) / COLUMNS * COLUMNS };
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define ALIGNED _Alignas(64) float

struct Attention {
  const scalar *query, *key, *value;  // [tokens, heads, width]
  const int32_t *query_starts, *key_starts;  // of each segment, and the end of the last
  const int64_t *key_indices;
  const float *sinks;  // [heads], or null
  scalar *result;
  float *logsumexp;  // [tokens, heads]
  int64_t segments, key_heads, parts, window;
  double scale, cap;  // a cap of 0 is none
  const scalar *gradient;  // from here on, only the backward pass has the fields
  scalar *query_grad;
  float *key_grads, *value_grads;  // [keys, parts, key heads, width]
};

struct Tile {
  int64_t key_head, part, size, first_key, end_key;
  const int64_t *key_indices;  // of the segment
  int64_t place[TILE];  // of each query in [tokens, heads]
  int32_t position[TILE];  // of each query among the segment's keys
  ALIGNED query[TILE][DEPTH], transposed[WIDTH][TILE], keys[BLOCK][DEPTH], values[BLOCK][VALUE_DEPTH];
};

// Sets `result`, [rows, columns], to left @ right, or adds that to it. `left` has the strides `across` and `along`.
static inline __attribute__((always_inline)) void multiply(
    float *result, int adds, const float *left, int across, int along, const float *right, int rows, int inner,
    int columns) {
  for (int row = 0; row < rows; row += ROWS)
    for (int column = 0; column < columns; column += COLUMNS) {
      vector sums[ROWS][VECTORS];
      for (int r = 0; r < ROWS; r++)
        for (int v = 0; v < VECTORS; v++)
          sums[r][v] = adds ? ((vector *)(result + (row + r) * columns + column))[v] : (vector){0};
      for (int i = 0; i < inner; i++)
        for (int r = 0; r < ROWS; r++)
          for (int v = 0; v < VECTORS; v++)
            sums[r][v] += left[(row + r) * across + i * along] * ((const vector *)(right + i * columns + column))[v];
      for (int r = 0; r < ROWS; r++)
        for (int v = 0; v < VECTORS; v++) ((vector *)(result + (row + r) * columns + column))[v] = sums[r][v];
    }
}

// Reads a row for each of the tile's queries, and zeros for its unused places, both as they are and transposed.
static inline void read_rows(
    const struct Tile *t, const scalar *states, int width, int depth, float factor, float *rows, float *transposed) {
  memset(rows, 0, sizeof(float) * TILE * depth);
  for (int q = 0; q < t->size; q++)
    for (int i = 0; i < width; i++) rows[q * depth + i] = load(states[t->place[q] * width + i]) * factor;
  for (int i = 0; i < width; i++)
    for (int q = 0; q < TILE; q++) transposed[i * TILE + q] = rows[q * depth + i];
}

// Reads the block of keys and values from `first`, writes their scores, and returns how many keys it has.
static int score_block(const struct Attention *a, struct Tile *t, int64_t first, float scores[BLOCK][TILE]) {
  int size = least(BLOCK, t->end_key - first);
  for (int k = 0; k < size; k++) {
    int64_t place = t->key_indices[first + k] * a->key_heads + t->key_head;
    for (int i = 0; i < WIDTH; i++) t->keys[k][i] = load(a->key[place * WIDTH + i]);
    for (int i = 0; i < VALUE_WIDTH; i++) t->values[k][i] = load(a->value[place * VALUE_WIDTH + i]);
  }
  multiply(*scores, 0, *t->keys, DEPTH, 1, *t->transposed, size, WIDTH, TILE);
  float cap = a->cap;
  for (int k = 0; cap && k < size; k++)
    for (int q = 0; q < TILE; q++) scores[k][q] = soft_cap(scores[k][q], cap);
  uint32_t window = a->window;
  for (int k = 0; k < size; k++)
    for (int q = 0; q < TILE; q++)  // the distance to a later key wraps round, and so is beyond any window
      scores[k][q] = choose((uint32_t)(t->position[q] - (int32_t)first - k) < window, scores[k][q], -INFINITY);
  return size;
}

static void forward_tile(const struct Attention *a, struct Tile *t) {
  ALIGNED scores[BLOCK][TILE], mixed[TILE][VALUE_DEPTH] = {0}, peak[TILE], mass[TILE], top[TILE], decay[TILE];
  for (int q = 0; q < TILE; q++) {
    peak[q] = top[q] = a->sinks ? a->sinks[t->place[q] % (a->key_heads * GROUP)] : -FLT_MAX;
    mass[q] = a->sinks ? 1 : 0;
  }
  for (int64_t first = t->first_key; first < t->end_key; first += BLOCK) {
    int size = score_block(a, t, first, scores);
    for (int k = 0; k < size; k++)
      for (int q = 0; q < TILE; q++) top[q] = scores[k][q] > top[q] ? scores[k][q] : top[q];
    for (int q = 0; q < TILE; q++) mass[q] *= decay[q] = vector_exp(peak[q] - top[q]), peak[q] = top[q];
    for (int k = 0; k < size; k++)
      for (int q = 0; q < TILE; q++) mass[q] += scores[k][q] = vector_exp(scores[k][q] - peak[q]);
    for (int q = 0; q < t->size; q++)
      for (int i = 0; i < VALUE_DEPTH; i++) mixed[q][i] *= decay[q];
    multiply(*mixed, 1, *scores, 1, TILE, *t->values, t->size, size, VALUE_DEPTH);
  }
  for (int q = 0; q < t->size; q++) {
    scalar *result = a->result + t->place[q] * VALUE_WIDTH;
    for (int i = 0; i < VALUE_WIDTH; i++) result[i] = store(mixed[q][i] / mass[q]);
    a->logsumexp[t->place[q]] = peak[q] + logf(mass[q]);
  }
}

static void backward_tile(const struct Attention *a, struct Tile *t) {
  ALIGNED gradient[TILE][VALUE_DEPTH], transposed[VALUE_WIDTH][TILE], logsumexp[TILE], along[TILE] = {0};
  ALIGNED shares[BLOCK][TILE], score_grads[BLOCK][TILE], query_grad[TILE][DEPTH] = {0};
  ALIGNED key_grad[BLOCK][DEPTH], value_grad[BLOCK][VALUE_DEPTH];
  read_rows(t, a->gradient, VALUE_WIDTH, VALUE_DEPTH, 1, *gradient, *transposed);
  for (int q = 0; q < TILE; q++) {
    logsumexp[q] = a->logsumexp[t->place[q]];
    for (int i = 0; i < VALUE_WIDTH; i++) along[q] += gradient[q][i] * load(a->result[t->place[q] * VALUE_WIDTH + i]);
  }
  float inverse_cap = a->cap ? 1 / a->cap : 0, scale = a->scale;
  for (int64_t first = t->first_key; first < t->end_key; first += BLOCK) {
    int size = score_block(a, t, first, shares);
    multiply(*score_grads, 0, *t->values, VALUE_DEPTH, 1, *transposed, size, VALUE_WIDTH, TILE);
    for (int k = 0; k < size; k++)
      for (int q = 0; q < TILE; q++) {
        float score = shares[k][q], capped = choose(score == -INFINITY, 0, score * inverse_cap);
        shares[k][q] = vector_exp(score - logsumexp[q]);
        score_grads[k][q] = shares[k][q] * (score_grads[k][q] - along[q]) * (1 - capped * capped);
      }
    multiply(*query_grad, 1, *score_grads, 1, TILE, *t->keys, t->size, size, DEPTH);
    multiply(*key_grad, 0, *score_grads, TILE, 1, *t->query, size, t->size, DEPTH);
    multiply(*value_grad, 0, *shares, TILE, 1, *gradient, size, t->size, VALUE_DEPTH);
    for (int k = 0; k < size; k++) {
      int64_t place = (t->key_indices[first + k] * a->parts + t->part) * a->key_heads + t->key_head;
      for (int i = 0; i < WIDTH; i++) a->key_grads[place * WIDTH + i] += key_grad[k][i];
      for (int i = 0; i < VALUE_WIDTH; i++) a->value_grads[place * VALUE_WIDTH + i] += value_grad[k][i];
    }
  }
  for (int q = 0; q < t->size; q++) {
    scalar *result = a->query_grad + t->place[q] * WIDTH;
    for (int i = 0; i < WIDTH; i++) result[i] = store(query_grad[q][i] * scale);
  }
}

// A task is one key head, and of its tiles every `parts`-th. Each part has gradients of keys and values of its own.
static void each_tile(int64_t task, const struct Attention *a, void (*compute)(const struct Attention *, struct Tile *)) {
  struct Tile t = {.key_head = task / a->parts, .part = task % a->parts};
  for (int64_t segment = 0, number = 0; segment < a->segments; segment++) {
    int64_t start = a->query_starts[segment], tokens = a->query_starts[segment + 1] - start;
    int64_t earlier = a->key_starts[segment + 1] - a->key_starts[segment] - tokens;
    t.key_indices = a->key_indices + a->key_starts[segment];
    for (int64_t first = 0; first < tokens * GROUP; first += TILE) {
      if (number++ % a->parts != t.part) continue;
      t.size = least(TILE, tokens * GROUP - first);
      for (int q = 0; q < TILE; q++) {
        int64_t pair = first + least(q, t.size - 1), token = pair / GROUP;
        t.place[q] = ((start + token) * a->key_heads + t.key_head) * GROUP + pair % GROUP;
        t.position[q] = earlier + token;
      }
      t.first_key = t.position[0] + 1 - least(t.position[0] + 1, a->window), t.end_key = t.position[TILE - 1] + 1;
      read_rows(&t, a->query, WIDTH, DEPTH, a->scale, *t.query, *t.transposed);
      compute(a, &t);
    }
  }
}

void forward(int64_t begin, int64_t end, const struct Attention *a) {
  for (int64_t task = begin; task < end; task++) each_tile(task, a, forward_tile);
}

void backward(int64_t begin, int64_t end, const struct Attention *a) {
  for (int64_t task = begin; task < end; task++) each_tile(task, a, backward_tile);
}
