# The indexer of sparse attention. Makefile.cubin defines `variant` and `variant_for`.

# The query's heads take half the registers, and what the loop over queries needs is spilled.
$(foreach format,e4m3 fp16 bf16,$(call variant,select_keys_score_$(format),select/score.cu,\
  FORMAT=$(format) ALLOWED_STACK_BYTES=96))
$(foreach format,e4m3 bf16,$(call variant_for,90a,select_keys_score_$(format)_wgmma,select/score_sm90.cu,\
  FORMAT=$(format) ALLOWED_STACK_BYTES=96))
$(call variant,select_keys_top,select/top.cu,CLUSTERS=0)
$(call variant_for,90a,select_keys_top_cluster,select/top.cu,CLUSTERS=1)
