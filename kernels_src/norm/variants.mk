# The norms. Makefile.cubin defines `variant`.

$(foreach format,fp16 bf16,\
  $(call variant,norm_$(format),norm/norm.cu,FORMAT=$(format) PIECES=1)\
  $(call variant,norm_$(format)_wide,norm/norm.cu,FORMAT=$(format) PIECES=4))
