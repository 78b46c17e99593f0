# The quantisers of activations. Makefile.cubin defines `variant`.

$(call variant,quantize_fp16_to_e4m3,quantize/quantize.cu,FORMAT=fp16 TO_NVFP4=0)
$(call variant,quantize_bf16_to_e4m3,quantize/quantize.cu,FORMAT=bf16 TO_NVFP4=0)
$(call variant,quantize_fp16_to_nvfp4,quantize/quantize.cu,FORMAT=fp16 TO_NVFP4=1)
$(call variant,quantize_bf16_to_nvfp4,quantize/quantize.cu,FORMAT=bf16 TO_NVFP4=1)
$(call variant,quantize_fp16_to_int8,quantize/int8.cu,FORMAT=fp16)
$(call variant,quantize_bf16_to_int8,quantize/int8.cu,FORMAT=bf16)
