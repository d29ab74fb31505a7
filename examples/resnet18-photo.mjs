// Turns a photo into a network's input, as timm does for evaluation.
import sharp from "sharp";

/** Python rounds halves to even, and a crop that is off by a pixel moves the logits. */
const centred = (margin) => Math.floor(margin / 2) + (margin % 4 === 3 ? 1 : 0);

/** Upright RGB bytes, scaled until the crop takes `share` of the shorter side. What is transparent becomes white. */
async function centreCrop(path, size, share) {
  const image = sharp(path, { autoOrient: true });
  const upright = (await image.metadata()).autoOrient;
  const shorter = Math.min(upright.width, upright.height);
  const scaled = (side) => Math.floor((Math.floor(size / share) * side) / shorter);
  const [width, height] = [scaled(upright.width), scaled(upright.height)];
  return image
    .flatten({ background: "white" })
    .resize(width, height, { fit: "fill", kernel: "cubic", fastShrinkOnLoad: false })
    .extract({ left: centred(width - size), top: centred(height - size), width: size, height: size })
    .toColourspace("srgb")
    .raw()
    .toBuffer();
}

/** A batch of one normalised image, `[1, 3, size, size]`. The settings are `pretrained_cfg` in a timm config.json. */
export async function readPhoto(path, { input_size: [, size], crop_pct: share, mean, std }) {
  const pixels = await centreCrop(path, size, share).catch((cause) => {
    throw new Error(`cannot read ${path} as an image: ${cause.message.split("\n")[0]}`, { cause });
  });
  // The decoder puts channels innermost, and the network wants a plane for each.
  const data = new Float32Array(3 * size * size);
  for (let channel = 0; channel < 3; channel++) {
    for (let i = 0; i < size * size; i++)
      data[channel * size * size + i] = (pixels[3 * i + channel] / 255 - mean[channel]) / std[channel];
  }
  return { data, shape: [1, 3, size, size] };
}
