export * from "./columns.js";
export * from "./convolution.js";
export * from "./pooling.js";
export * from "./resizing.js";
export * from "./transposed.js";
export * from "./vision.js";
