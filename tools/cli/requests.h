/* From the flags of `cubinet match` to a request of each operator, and its plan. */
#ifndef CUBINET_CLI_REQUESTS_H
#define CUBINET_CLI_REQUESTS_H

#include "cubinet/cubinet.h"
#include "options.h"

typedef struct Request {
  const char *op;
  const Options *options;
  cubinet_device device;
  cubinet_plan plan;
  char text[256];      /* what the flags were taken to mean */
  const char *refusal; /* if the reason is not the library's last error */
} Request;

/* Each fills the plan and the text, or ends the process if a flag does not apply. */
cubinet_status match_attention(Request *request);
cubinet_status match_cache_write(Request *request);
cubinet_status match_merge(Request *request);
cubinet_status match_gemm(Request *request);
cubinet_status match_pack(Request *request);
cubinet_status match_quantize(Request *request);

void add_text(Request *request, const char *format, ...) __attribute__((format(printf, 2, 3)));
void forbid_flags(const Request *request, Flag first, Flag last);

#endif
