// How a call's requests are cut into chunks, without a pass over all of them: the number of a
// request's first chunk follows from its first token and its index. Some numbers stay unused.
#pragma once

#include "recurrent/numbers.cuh"
#include "recurrent/requests.cuh"

DEVICE int first_chunk_at(const LinearParams &params, int request, int first_token) {
  return first_token / CHUNK_TOKENS + request * params.spare_chunks;
}

// The first chunk is cut short at its start, so that every save falls on the end of a chunk.
struct ChunkedRequest : Request {
  int first_chunk;
  int shift;
  int end_chunk; // first_chunk, if the step kernel has the request

  DEVICE ChunkedRequest(const LinearParams &params, int request)
      : Request(params.batch, request), first_chunk(first_chunk_at(params, request, first_token)),
        shift(params.batch.first_saves != nullptr || params.batch.save_count == 1
                  ? -first_save & (CHUNK_TOKENS - 1)
                  : 0),
        end_chunk(first_chunk + (length > params.batch.lead
                                     ? (shift + length + CHUNK_TOKENS - 1) / CHUNK_TOKENS
                                     : 0)) {}

  // Of the chunk's first row, in the request.
  DEVICE int position_of(int chunk) const { return (chunk - first_chunk) * CHUNK_TOKENS - shift; }

  DEVICE bool has_token(int position) const { return u32(position) < u32(length); }
  DEVICE bool has_chunk(int chunk) const { return chunk >= first_chunk && chunk < end_chunk; }
};

// For a whole warp. The chunk may be an unused one.
DEVICE ChunkedRequest request_near(const LinearParams &params, int chunk) {
  return {params, find_last(params.batch.batch, chunk, [&](int request) {
            return first_chunk_at(params, request, first_token_of(params.batch, request));
          })};
}

DEVICE char *record_of(const LinearParams &params, int head, int chunk) {
  return params.records + (i64(head) * params.chunk_count + chunk) * params.record_bytes;
}

// After a record with a decay for each channel.
DEVICE int tile_offset(const LinearParams &params, int tile) {
  return int(sizeof(ChunkRecord)) + (4 + 2 * CHUNK_TOKENS * tile) * params.head_dim;
}

// The state of the request that runs on into `span`, and below it the matrix that took the previous
// span's to it.
DEVICE float *border_before(const LinearParams &params, int span, int head) {
  return params.borders + (i64(span - 1) * params.heads + head) *
                              (params.head_dim_v + params.head_dim) * params.head_dim;
}
