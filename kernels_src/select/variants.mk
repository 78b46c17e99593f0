# The indexer of sparse attention. Makefile.cubin defines `variant`.

# The query's heads take half the registers, and what the loop over queries needs is spilled.
$(foreach format,e4m3 fp16 bf16,$(call variant,select_keys_score_$(format),select/score.cu,\
  FORMAT=$(format) ALLOWED_STACK_BYTES=96))
$(call variant,select_keys_top,select/top.cu,)
