"""Plans fits and runs them on Ray. The mathematics is in `kt_ray.models`."""
