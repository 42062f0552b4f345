// Between an image, with a row per pixel and example, and its flat form, with a row per example.
#include "common.cuh"

KERNEL flatten(View<const Signal> image, View<Signal> out) {
    follow_earlier_work();
    const Index pixels = image.rows / out.rows;
    for_each_pack(out, [&](Index example, Index col) {
        Index channel = col / pixels, pixel = col - channel * pixels;
        store(out, example, col, [&](int) {
            const Real value = channel < image.cols ? Real(image(pixel * out.rows + example, channel)) : 0;
            if (++pixel == pixels) pixel = 0, ++channel;
            return value;
        });
    });
}

// Takes the rows `indices` of `flat`; without those, all.
KERNEL unflatten(View<const Signal> flat, View<const Index> indices, View<Signal> out, Index increment) {
    follow_earlier_work();
    const Index count = indices.data ? indices.cols : flat.rows, pixels = out.rows / count;
    for_each_pack(out, [&](Index row, Index col) {
        const Index pixel = row / count, example = row - pixel * count;
        const Signal* channels = &flat(indices.data ? indices[example] : example, pixel);
        const auto base = increment ? load(out, row, col) : Pack<Signal>{};
        store(out, row, col, [&](int i) { return col + i < out.cols ? base[i] + Real(channels[(col + i) * pixels]) : 0; });
    });
}
