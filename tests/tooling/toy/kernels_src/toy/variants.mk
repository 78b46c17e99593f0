$(call variant,toy_scale,toy/scale.cu,THREADS=128)
