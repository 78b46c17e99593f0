# The merge of partial results. Makefile.cubin defines `variant`.

$(call variant,merge_fp16,merge/merge.cu,FORMAT=fp16)
$(call variant,merge_bf16,merge/merge.cu,FORMAT=bf16)
