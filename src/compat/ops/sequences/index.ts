export * from "./deepseek.js";
export * from "./products.js";
export * from "./recurrent.js";
