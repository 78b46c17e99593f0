# The embedding gather. Makefile.cubin defines `variant`.

$(foreach format,fp16 bf16,$(call variant,gather_$(format),gather/gather.cu,FORMAT=$(format)))
