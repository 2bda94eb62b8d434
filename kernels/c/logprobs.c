// The work on the logits of one slice of the vocabulary, [tokens, width], as `head.py` defines it. A task is a token.

#include "scalar.h"

struct Stats {
  const scalar *logits;
  const int64_t *targets;
  float *peak, *mass, *moment, *chosen;
  int64_t start, width;
  double scale;
};

void add_to_stats(int64_t begin, int64_t end, const struct Stats *a) {
  for (int64_t token = begin, width = a->width; token < end; token++) {
    const scalar *logits = a->logits + token * width;
    float scale = a->scale, mass = 0, moment = 0;
    int32_t highest = rank_of(a->peak[token]);
    for (int64_t i = 0; i < width; i++) highest = higher(highest, load(logits[i]) * scale);
    float peak = of_rank(highest);
    for (int64_t i = 0; i < width; i++) {
      float below = load(logits[i]) * scale - peak, share = vector_exp(below);
      mass += share, moment += share * below;
    }
    float drop = a->start ? a->peak[token] - peak : 0, decay = vector_exp(drop);
    a->moment[token] = (a->moment[token] + drop * a->mass[token]) * decay + moment;
    a->mass[token] = a->mass[token] * decay + mass;
    a->peak[token] = peak;
    int64_t column = a->targets[token] - a->start;
    if (0 <= column && column < width) a->chosen[token] = load(logits[column]) * scale;
  }
}

struct Gradient {
  scalar *logits;  // which are overwritten with their gradient
  const int64_t *targets;
  const float *normaliser, *entropy, *logprob_grad, *entropy_grad;  // the last may be null
  int64_t start, width;
  double scale;
};

void logit_gradient(int64_t begin, int64_t end, const struct Gradient *a) {
  for (int64_t token = begin, width = a->width; token < end; token++) {
    scalar *logits = a->logits + token * width;
    float scale = a->scale, normaliser = a->normaliser[token], entropy = a->entropy[token];
    float logprob_grad = a->logprob_grad[token], entropy_grad = a->entropy_grad ? a->entropy_grad[token] : 0;
    int32_t column = a->targets[token] - a->start;
    for (int32_t i = 0; i < (int32_t)width; i++) {
      float logprob = load(logits[i]) * scale - normaliser;
      float through_softmax = vector_exp(logprob) * (logprob_grad + entropy_grad * (logprob + entropy));
      logits[i] = store(scale * ((i == column ? logprob_grad : 0) - through_softmax));
    }
  }
}
