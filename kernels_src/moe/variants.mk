# The last step of a mixture of experts; the others are in gemm/. Makefile.cubin defines `variant`.

$(foreach format,fp16 bf16,$(call variant,moe_sum_$(format),moe/sum.cu,FORMAT=$(format)))
