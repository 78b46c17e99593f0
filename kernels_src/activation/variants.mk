# The activation kernels. Makefile.cubin defines `variant`.

$(foreach format,fp16 bf16,$(call variant,activation_$(format),activation/activation.cu,FORMAT=$(format)))
