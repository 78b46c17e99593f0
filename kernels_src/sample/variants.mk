# The sampler's two kernels, for each type of logits. Makefile.cubin defines `variant`.

$(foreach format,fp16 bf16 fp32,$(foreach part,summarise choose,\
  $(call variant,sample_$(part)_$(format),sample/$(part).cu,FORMAT=$(format))))
