"""The skin that programs written for hessianfree 0.4.0 see. Nothing below imports it."""
